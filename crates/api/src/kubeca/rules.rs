//! Pieces of schema that several fields share.

use kube::core::cel::Rule;

pub(super) const DNS_LABEL: &str = "^[a-z0-9]([-a-z0-9]*[a-z0-9])?$";
pub(super) const DNS_SUBDOMAIN: &str = r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$";

/// CEL that is true if `field` is safe to give to `duration()`, whose own error names no remedy.
pub(super) fn is_duration(field: &str) -> String {
    format!("{field}.matches('^[+]?(([0-9]+([.][0-9]*)?|[.][0-9]+)(ns|us|\u{b5}s|\u{3bc}s|ms|s|m|h))+$')")
}

/// A Go duration of at least `minimum`.
///
/// A stored value passes while it is unchanged. Kubernetes 1.32 does not grant that to status writes by
/// itself, and the controller could then not report the bad value.
pub(super) fn duration_of_at_least(minimum: &str) -> Rule {
    let valid = format!("{} && duration(self) >= duration('{minimum}')", is_duration("self"));
    let message = format!(
        "must be a duration of at least {minimum} in the units h, m and s, such as 2160h for 90 days"
    );
    Rule::new(format!("(oldSelf.hasValue() && oldSelf.value() == self) || ({valid})"))
        .optional_old_self(true)
        .message(message.as_str())
}
