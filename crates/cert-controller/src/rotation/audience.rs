//! Everything that shows roots to clients.

use std::sync::Mutex;

use common::lock;

use crate::ca::Ca;

type Member = Box<dyn Fn(&Ca) -> Vec<String> + Send>;

#[derive(Default)]
pub(crate) struct Audience(Mutex<Vec<Member>>);

impl Audience {
    /// `lagging` names, from caches, the objects that should hold a CA's roots and do not yet. It must not
    /// hold the term's context, which holds it.
    pub(crate) fn join(&self, lagging: impl Fn(&Ca) -> Vec<String> + Send + 'static) {
        lock(&self.0).push(Box::new(lagging));
    }

    pub(super) fn lagging(&self, ca: &Ca) -> Vec<String> {
        lock(&self.0).iter().flat_map(|lagging| lagging(ca)).collect()
    }
}
