//! Logs, on standard error.

use std::fmt::{self, Write};

use tracing::level_filters::LevelFilter;
use tracing_subscriber::field::MakeExt;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::{Writer, debug_fn};
use tracing_subscriber::prelude::*;

use super::{Flags, LogFormat};

pub(super) fn start(flags: &Flags) {
    // kube logs the body of a reply that it cannot parse, which may be a Secret. Its errors reach us anyway.
    // Targets match by prefix, so a bare "kube" would silence kubelet-podcert-agent too.
    let silenced = ["kube::", "kube_"].map(|target| (target, LevelFilter::OFF));
    let filter = Targets::new().with_default(flags.log_level).with_targets(silenced);
    let lines = tracing_subscriber::fmt::layer().with_writer(std::io::stderr).with_target(false);
    let lines = match flags.log_format {
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
        LogFormat::Text => lines.fmt_fields(debug_fn(write_field).delimited(" ")).boxed(),
    };
    tracing_subscriber::registry().with(lines).with(filter).init();
}

/// Escapes control characters, so that a user's text cannot forge a line.
fn write_field(line: &mut Writer<'_>, field: &tracing::field::Field, value: &dyn fmt::Debug) -> fmt::Result {
    if field.name() != "message" {
        write!(line, "{field}=")?;
    }
    let mut text = String::new();
    write!(text, "{value:?}")?;
    text.chars().try_for_each(|c| {
        if c.is_control() { write!(line, "{}", c.escape_default()) } else { line.write_char(c) }
    })
}
