# The back ends' tests.
