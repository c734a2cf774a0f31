"""The scripts behind the measurements in the docs.

They may use private names, and Drillyard imports none of them.
"""
