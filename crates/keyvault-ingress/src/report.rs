//! What a pass found out about one reference. It becomes events, metrics, and the time of the next pass.

use std::sync::Arc;

use common::{ApiError, Key};
use jiff::{SignedDuration, Timestamp};

use crate::owner::{Owner, Reference};

/// The watch normally brings the write that won much sooner.
const CONFLICT_PAUSE: SignedDuration = SignedDuration::from_secs(1);
/// An object without our labels is not watched, so nothing tells us when it goes.
const STRANGER_PAUSE: SignedDuration = SignedDuration::from_secs(30);
/// The API server forgets an event after an hour, and `kubectl describe` should show a fault while it lasts.
pub(crate) const REMINDER: SignedDuration = SignedDuration::from_mins(45);
const LONGEST_NOTICE: SignedDuration = SignedDuration::from_hours(14 * 24);

/// People alert on these, so each keeps its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reason {
    InvalidInput,
    FailedUpdateOrCreateSpc,
    FailedUpdateOrCreatePlaceholderPodDeployment,
    FailedUpdateOrCreateSecret,
    FailedUpdateUpstreamCertRef,
    UnusualVaultUri,
    NameConflict,
    SecretNotReferenced,
    SecretNotRenewed,
    NotPermitted,
    TokenExchangeFailed,
    VaultError,
    InvalidCertificate,
    CertificateExpiring,
    CertificateSynced,
    HandingOver,
    WaitingForSecret,
}

impl Reason {
    pub(crate) fn name(self) -> String {
        match self {
            Self::FailedUpdateOrCreateSpc => "FailedUpdateOrCreateSPC".to_owned(),
            Self::UnusualVaultUri => "UnusualVaultURI".to_owned(),
            _ => format!("{self:?}"),
        }
    }

    pub(crate) fn is_warning(self) -> bool {
        !matches!(self, Self::CertificateSynced | Self::HandingOver | Self::WaitingForSecret)
    }

    /// Whether somebody must act, rather than take note.
    pub(crate) fn needs_action(self) -> bool {
        self.is_warning() && !matches!(self, Self::UnusualVaultUri | Self::SecretNotReferenced)
    }

    /// When a finding that was announced at `since` calls for another pass.
    pub(crate) fn next_look(self, since: Timestamp, now: Timestamp) -> Option<Timestamp> {
        match self {
            // Pods are not watched, and one on a dead node can take days to go.
            Self::HandingOver => {
                now.checked_add((now.duration_since(since) / 4).clamp(CONFLICT_PAUSE, STRANGER_PAUSE)).ok()
            }
            _ => since.checked_add(REMINDER).ok().filter(|_| self.needs_action()),
        }
    }

    pub(crate) fn with(self, message: impl Into<String>) -> Finding {
        Finding { reason: self, message: message.into() }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Finding {
    pub(crate) reason: Reason,
    pub(crate) message: String,
}

/// When a certificate starts and ends.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Validity {
    pub(crate) start: Timestamp,
    pub(crate) end: Timestamp,
}

impl Validity {
    pub(crate) fn of(certificate: &pki::Certificate) -> Self {
        Self { start: certificate.not_before(), end: certificate.not_after() }
    }

    pub(crate) fn covers(&self, now: Timestamp) -> bool {
        (self.start..self.end).contains(&now)
    }
}

#[derive(Debug)]
pub(crate) struct Report {
    pub(crate) key: Key,
    listener: Option<String>,
    pub(crate) now: Timestamp,
    pub(crate) findings: Vec<Finding>,
    /// Ingresses and Gateways that get the findings too, besides the owner.
    pub(crate) users: Vec<Arc<Owner>>,
    /// When the Secret's certificate ends.
    pub(crate) end: Option<Timestamp>,
    /// When the vault last gave a usable certificate.
    pub(crate) fetched: Option<Timestamp>,
    /// When to look again, though nothing has changed.
    pub(crate) again: Option<Timestamp>,
    /// A request that failed, to be repeated with backoff.
    pub(crate) error: Option<ApiError>,
}

impl Report {
    pub(crate) fn new(reference: &Reference, now: Timestamp) -> Self {
        Self { listener: reference.listener.clone(), ..Self::for_secret(reference.key.clone(), now) }
    }

    pub(crate) fn for_secret(key: Key, now: Timestamp) -> Self {
        Self {
            key,
            listener: None,
            now,
            findings: Vec::new(),
            users: Vec::new(),
            end: None,
            fetched: None,
            again: None,
            error: None,
        }
    }

    pub(crate) fn add(&mut self, mut finding: Finding) {
        if let Some(listener) = &self.listener {
            finding.message = format!("listener {listener}: {}", finding.message);
        }
        self.findings.push(finding);
    }

    pub(crate) fn again_at(&mut self, time: Timestamp) {
        self.again = Some(self.again.map_or(time, |earlier| earlier.min(time)));
    }

    pub(crate) fn again_soon(&mut self) {
        self.again_after(CONFLICT_PAUSE);
    }

    fn again_after(&mut self, pause: SignedDuration) {
        self.again_at(self.now.checked_add(pause).unwrap_or(Timestamp::MAX));
    }

    /// The outcome of a request if it passed. Losing a race for an object is routine, and gives no event.
    pub(crate) fn attempt<T>(&mut self, reason: Reason, outcome: Result<T, ApiError>) -> Option<T> {
        match outcome {
            Ok(value) => return Some(value),
            Err(error) if error.is_conflict() => self.again_soon(),
            Err(error) => {
                self.add(reason.with(error.to_string()));
                self.error = Some(error);
            }
        }
        None
    }

    /// Somebody else's object of this `kind` has our name.
    pub(crate) fn name_conflict(&mut self, kind: &str) {
        let name = self.key.name();
        let message =
            format!("{kind} {name} belongs to something else and is left alone; delete it, or rename this");
        self.add(Reason::NameConflict.with(message));
        self.again_after(STRANGER_PAUSE);
    }

    /// Warns that the Secret is kept as it is. `cause` includes the remedy.
    pub(crate) fn not_renewed(&mut self, cause: &str) {
        let message = format!("Secret {} is kept but no longer renewed, because {cause}", self.key.name());
        self.add(Reason::SecretNotRenewed.with(message));
    }

    /// Notes the certificate in the Secret, and warns from 14 days or a sixth of its life before its end.
    pub(crate) fn serving(&mut self, Validity { start, end }: Validity) {
        self.end = Some(end);
        let notice = (end.duration_since(start) / 6).clamp(SignedDuration::ZERO, LONGEST_NOTICE);
        let warn_at = end.checked_sub(notice).unwrap_or(Timestamp::MIN);
        if self.now < warn_at {
            return self.again_at(warn_at);
        }
        let (name, verb) = (self.key.name(), if self.now < end { "expires" } else { "expired" });
        self.add(Reason::CertificateExpiring.with(format!(
            "the certificate in Secret {name} {verb} at {end}; renew it in the vault, \
             and check that the URI pins no version and that new versions arrive"
        )));
        if self.now < end {
            self.again_at(end);
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::names::URI;
    use crate::owner::Kind;
    use crate::owner::tests::{WEB, owner};

    #[test]
    fn the_warning_starts_14_days_or_a_sixth_before_the_end() {
        let day = |n: i64| Timestamp::UNIX_EPOCH + SignedDuration::from_hours(24 * n);
        let owner = owner(Kind::Ingress, "shop", json!({ URI: WEB }), json!({}));
        for (life, today, word, again) in [
            (365, 350, None, Some(351)),
            (365, 351, Some("expires"), Some(365)),
            (6, 4, None, Some(5)),
            (6, 5, Some("expires"), Some(6)),
            (6, 6, Some("expired"), None),
        ] {
            let mut report = Report::new(&owner.references[0], day(today));
            report.serving(Validity { start: day(0), end: day(life) });
            let said = report.findings.first().and_then(|it| it.message.split(' ').nth(5));
            assert_eq!((said, report.again), (word, again.map(day)), "day {today} of {life}");
        }
    }
}
