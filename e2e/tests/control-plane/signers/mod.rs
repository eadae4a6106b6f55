//! cert-controller's signers, and the node agent that asks them.

mod agent;
mod bundles;
mod general;
mod pods;
mod requester;
mod scene;
mod threats;
