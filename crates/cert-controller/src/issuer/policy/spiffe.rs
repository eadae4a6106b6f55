//! Keeps one namespace from taking another's SPIFFE ID where no rule speaks about URIs.

use super::Violation;

/// Verifiers differ in how they normalise a URI. So anything that one of them might place in a trust
/// domain is held to that domain's one plain spelling.
pub(super) fn check(uri: &str, namespace: &str, trust_domains: &[String]) -> Result<(), Violation> {
    let Some((scheme, rest)) = uri.split_once("://") else { return Ok(()) };
    let authority = rest.split(['/', '?', '#']).next().unwrap_or_default();
    let host = authority.rsplit('@').next().and_then(|address| address.split(':').next()).unwrap_or_default();
    let domain = trust_domains.iter().find(|domain| domain.eq_ignore_ascii_case(host));
    let Some(domain) = domain.filter(|_| scheme.eq_ignore_ascii_case("spiffe")) else { return Ok(()) };

    let prefix = format!("spiffe://{domain}/ns/{namespace}/");
    let is_plain = |segment: &str| {
        !matches!(segment, "" | "." | "..")
            && segment.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-_".contains(&byte))
    };
    match uri.strip_prefix(&prefix) {
        Some(path) if path.split('/').all(is_plain) => Ok(()),
        _ => Err(Violation::ForeignSpiffeId { uri: uri.to_owned(), prefix }),
    }
}
