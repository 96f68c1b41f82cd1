# The whole protocol on the Montgomery County 911 log, with months in place of years.
calls: montgomery
