"""The scripts behind the measured figures in the docs.

They may use private names; the product imports none of them.
"""
