"""Small environments and programs, written as a user would write them.

The product imports none of them.
"""
