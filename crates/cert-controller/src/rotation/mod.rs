//! INTERFACE ONLY.
#![allow(dead_code)]
mod audience;
pub(crate) use self::audience::Audience;
