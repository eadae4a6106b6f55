//! INTERFACE ONLY.
#![allow(dead_code)]
mod audience;
pub(crate) use self::audience::Audience;
mod lane;
pub(crate) use self::lane::{Lane, Turn};
