//! Wire types and names of the APIs that kubetrust serves, with a module for each API group.
//!
//! Doc comments on fields become `kubectl explain` text, so they are written for users.

pub mod certificates;
pub mod duration;
pub mod kubeca;
pub mod ocm;
pub mod pod;
pub mod podcert;
pub mod routing;
pub mod runtime;
