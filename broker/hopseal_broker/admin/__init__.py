"""Administrative operations. They return data; `cli` parses arguments and prints.

An operation that writes takes an `actor`: the operator's login name, which the audit log records as `login`.
"""
