//! Reads the Prometheus text format.

/// The sum of the series of metric `name` that carry all of `labels`, or `None` if there is none.
///
/// Label values are compared as they are written, escapes included.
pub fn sample(text: &str, name: &str, labels: &[(&str, &str)]) -> Option<f64> {
    let wanted: Vec<_> = labels.iter().map(|(label, value)| format!(",{label}=\"{value}\"")).collect();
    let value_if_wanted = |line: &str| {
        let rest = line.strip_prefix(name)?;
        let (present, rest) = match rest.strip_prefix('{') {
            Some(rest) => rest.rsplit_once('}')?,
            None => ("", rest),
        };
        let value: f64 = rest.strip_prefix(' ')?.split(' ').next()?.parse().ok()?;
        let present = format!(",{present}");
        wanted.iter().all(|label| present.contains(label)).then_some(value)
    };
    text.lines().filter_map(value_if_wanted).reduce(|sum, value| sum + value)
}
