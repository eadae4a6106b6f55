//! Wire types and names of the APIs that kubetrust serves.
