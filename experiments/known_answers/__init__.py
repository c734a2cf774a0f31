"""Small problems whose best policy can be computed exactly, to check that training maximises the user's return."""
