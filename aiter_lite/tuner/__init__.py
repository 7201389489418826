"""`aiter-lite tune`. A module named after each family times its candidates on the GPU, and makes launch rows."""
