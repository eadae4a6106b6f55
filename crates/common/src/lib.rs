//! What every kubetrust program needs around its own job.
