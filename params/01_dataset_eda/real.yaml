# Public data: ClaMP's PE headers and Montgomery County's 911 calls.
dataset: clamp
calls: montgomery
