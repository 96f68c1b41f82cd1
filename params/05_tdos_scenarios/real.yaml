# Eight scenarios on a month of the Montgomery County 911 log.
calls: montgomery
