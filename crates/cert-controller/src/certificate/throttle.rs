//! Slows a fight with something else that keeps editing a Secret.

use jiff::{SignedDuration, Timestamp};

const WINDOW: SignedDuration = SignedDuration::from_mins(10);
const FIRST_PAUSE: SignedDuration = SignedDuration::from_mins(1);
const LONGEST_PAUSE: SignedDuration = SignedDuration::from_hours(1);

/// Lets `ALLOWANCE` writes through in ten minutes. After that each must wait twice as long as the last,
/// until the edits have stopped for ten minutes.
#[derive(Debug, Default)]
pub(super) struct Throttle<const ALLOWANCE: usize> {
    recent: Vec<Timestamp>,
    /// The current pause, and when it ends.
    pause: Option<(SignedDuration, Timestamp)>,
    announced: bool,
}

impl<const ALLOWANCE: usize> Throttle<ALLOWANCE> {
    /// When the next write may happen, unless that is now.
    pub(super) fn closed_until(&self, now: Timestamp) -> Option<Timestamp> {
        self.pause.map(|(_, end)| end).filter(|end| now < *end)
    }

    /// True once for each pause.
    pub(super) fn announce(&mut self) -> bool {
        !std::mem::replace(&mut self.announced, true)
    }

    /// Notes a write that an outside edit caused.
    pub(super) fn record(&mut self, now: Timestamp) {
        self.recent.retain(|time| now.duration_since(*time) < WINDOW);
        self.recent.push(now);
        let pause = match self.pause {
            Some((pause, end)) if now.duration_since(end) < WINDOW => Some(LONGEST_PAUSE.min(pause * 2)),
            _ => (self.recent.len() >= ALLOWANCE).then_some(FIRST_PAUSE),
        };
        self.pause = pause.map(|pause| (pause, now + pause));
        self.announced = false;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{at, span};

    #[test]
    fn pauses_double_up_to_an_hour_and_end_with_the_fight() {
        let (mut throttle, mut now) = (Throttle::<3>::default(), at("00:00:00"));
        let mut pauses = Vec::new();
        for _ in 0..10 {
            throttle.record(now);
            let end = throttle.closed_until(now).unwrap_or(now);
            assert_eq!(throttle.closed_until(end), None);
            pauses.push(end.duration_since(now).as_mins());
            now = end;
        }
        assert_eq!(pauses, [0, 0, 1, 2, 4, 8, 16, 32, 60, 60]);
        assert!(throttle.announce() && !throttle.announce());

        throttle.record(now + span("10m"));
        assert_eq!(throttle.closed_until(now + span("10m")), None);
    }

    #[test]
    fn only_the_last_ten_minutes_count() {
        for (third, throttled) in [("00:09:59", true), ("00:10:00", false)] {
            let mut throttle = Throttle::<3>::default();
            ["00:00:00", "00:05:00", third].into_iter().for_each(|time| throttle.record(at(time)));
            assert_eq!(throttle.closed_until(at(third)).is_some(), throttled, "{third}");
        }
    }
}
