//! INTERFACE ONLY.
#![allow(dead_code, unused_variables)]

use common::preflight::Right;

use crate::term::Term;

#[derive(clap::Args, Clone, Debug)]
#[group(skip)]
pub(crate) struct Flags {}

impl Flags {
    /// The rights without which the program stays unready.
    pub(crate) fn rights(&self) -> Vec<Right> {
        Vec::new()
    }
}

/// Works until shutdown, if the flags say so. It is called on the leader once the caches are listed, and only
/// with the operator.
pub(crate) async fn run(term: &Term<'_>, flags: &Flags) {}
