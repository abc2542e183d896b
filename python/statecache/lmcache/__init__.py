"""Storage plug-ins for LMCache: `server` for `lmcache server`, and `inprocess` for its in-process mode.

LMCache imports one of them by name, and neither needs the other's half of LMCache.
"""
