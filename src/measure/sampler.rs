//! Decides when there are enough samples, and sums them up.

use crate::report::{Cell, Position, Settings};
use crate::stats;

const FEWEST_SAMPLES: usize = 3;

/// From this many samples on, those that agree may outvote the rest.
const FEWEST_TO_OUTVOTE: usize = 5;

/// Samples agree once their median is known to about this fraction.
const PRECISION: f64 = 0.003;

/// The same for a copy that meets one in the other direction. How the two share the link changes by
/// a few percent from run to run, which more samples in one run do not even out.
const OPPOSED_PRECISION: f64 = 0.015;

/// Sampling of one result ends after this many seconds, even if the samples still disagree.
const TIME_CAP: f64 = 0.06;

/// A first sample that all later ones beat by this fraction was still warming up.
const RISE: f64 = 0.02;

/// A rate that still rises after this many seconds is taken as it is.
const WARM_UP_CAP: f64 = 1.0;

#[derive(Clone, Debug)]
pub(super) struct Sampler {
    /// The count that the user asked for.
    exactly: Option<usize>,
    /// It takes three samples to see that warming up is over, even if fewer are reported.
    least: usize,
    /// Latencies fall as they warm up, and rates rise.
    falling: bool,
    is_opposed: bool,
    /// A mean counts every stray sample.
    is_for_mean: bool,
    /// Value and duration.
    samples: Vec<(f64, f64)>,
    warm_up_seconds: f64,
}

impl Sampler {
    pub fn for_rates(settings: &Settings) -> Self {
        let exactly = settings.samples.map(|count| count as usize);
        Self {
            exactly,
            least: exactly.unwrap_or(0).max(FEWEST_SAMPLES),
            falling: false,
            is_opposed: false,
            is_for_mean: settings.mean,
            samples: Vec::new(),
            warm_up_seconds: 0.0,
        }
    }

    pub fn for_opposed_rates(settings: &Settings) -> Self {
        Self {
            is_opposed: true,
            ..Self::for_rates(settings)
        }
    }

    pub fn for_latencies(settings: &Settings) -> Self {
        Self {
            falling: true,
            ..Self::for_rates(settings)
        }
    }

    /// Adds the value of a sample that lasted `seconds`.
    pub fn add(&mut self, value: f64, seconds: f64) {
        self.samples.push((value, seconds));
        let speed = |&(value, _): &(f64, f64)| if self.falling { value.recip() } else { value };
        while let [first, later @ ..] = &self.samples[..]
            && (FEWEST_SAMPLES - 1..=FEWEST_SAMPLES).contains(&later.len())
            && self.warm_up_seconds < WARM_UP_CAP
            && later
                .iter()
                .all(|sample| speed(sample) > speed(first) * (1.0 + RISE))
        {
            self.warm_up_seconds += first.1;
            self.samples.remove(0);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.samples.is_empty()
    }

    /// How many more samples to take before looking again. 0 means done.
    pub fn wanted(&self) -> usize {
        let count = self.samples.len();
        let missing = self.least.saturating_sub(count);
        if missing > 0 || self.exactly.is_some() {
            return missing;
        }
        // Stray samples do not move the median of many. Among few, they may be the majority.
        let values = self.values();
        let scatter = match count {
            ..FEWEST_TO_OUTVOTE => stats::spread(&values),
            _ => stats::robust_deviation(&values)
                .zip(stats::median(&values))
                .map(|(deviation, median)| deviation / median),
        };
        let is_precise = scatter.unwrap_or(0.0) / (count as f64).sqrt() <= self.precision();
        if is_precise || self.is_median_settled(&values) {
            return 0;
        }
        let seconds = self.seconds();
        let affordable = (TIME_CAP - seconds) / (seconds / count as f64);
        (affordable.round() as usize).min(count)
    }

    /// Whether more samples are allowed, and would make the result more precise.
    pub fn is_open_ended(&self) -> bool {
        self.exactly.is_none() && !self.is_opposed
    }

    pub fn ask_for_one_more(&mut self) {
        self.least = self.samples.len() + 1;
    }

    /// The time that the samples took.
    pub fn seconds(&self) -> f64 {
        self.samples.iter().map(|&(_, seconds)| seconds).sum()
    }

    /// As a fraction of the samples' mean.
    pub fn standard_error(&self) -> Option<f64> {
        let values = self.values();
        Some(stats::spread(&values)? / (values.len() as f64).sqrt())
    }

    fn precision(&self) -> f64 {
        if self.is_opposed {
            OPPOSED_PRECISION
        } else {
            PRECISION
        }
    }

    /// Other load can only slow a sample, so a median that matches the best sample met none. An
    /// opposed copy strays in both directions, so there the worst sample counts as much.
    fn is_median_settled(&self, values: &[f64]) -> bool {
        let ends = [f64::min, f64::max].map(|pick| values.iter().copied().reduce(pick));
        let [best, worst] = if self.falling {
            ends
        } else {
            [ends[1], ends[0]]
        };
        let matches = |end: Option<f64>| {
            let ratio = stats::median(values)
                .zip(end)
                .map(|(median, end)| median / end);
            ratio.is_some_and(|it| (it - 1.0).abs() <= self.precision())
        };
        !self.is_for_mean && (matches(best) || (self.is_opposed && matches(worst)))
    }

    /// The samples to report.
    pub fn values(&self) -> Vec<f64> {
        let surplus = self
            .exactly
            .map_or(0, |count| self.samples.len().saturating_sub(count));
        self.samples
            .iter()
            .skip(surplus)
            .map(|&(value, _)| value)
            .collect()
    }
}

/// The result of some samples: their median, or their mean if the user wants that.
pub(super) fn summary(samples: &[f64], settings: &Settings) -> Option<f64> {
    if settings.mean {
        stats::mean(samples)
    } else {
        stats::median(samples)
    }
}

/// The cell that holds the sum of the samplers' results.
pub(super) fn cell(position: Position, samplers: &[&Sampler], settings: &Settings) -> Option<Cell> {
    let series: Vec<Vec<f64>> = samplers.iter().map(|sampler| sampler.values()).collect();
    let count = series.iter().map(Vec::len).min()?;
    let sum_at = |index| series.iter().filter_map(|values| values.get(index)).sum();
    let samples: Vec<f64> = (0..count).map(sum_at).collect();
    Some(Cell {
        row: position.row,
        column: position.column,
        value: series
            .iter()
            .map(|values| summary(values, settings))
            .sum::<Option<f64>>()?,
        spread: stats::spread(&samples),
        samples,
        ..Cell::default()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Feeds samples of 10 ms until the sampler is content.
    fn sampled(mut sampler: Sampler, values: impl IntoIterator<Item = f64>) -> Vec<f64> {
        let mut values = values.into_iter();
        while sampler.wanted() > 0 {
            sampler.add(values.next().unwrap(), 0.01);
        }
        sampler.values()
    }

    fn rates(samples: Option<u32>) -> Sampler {
        Sampler::for_rates(&Settings {
            samples,
            ..Settings::default()
        })
    }

    #[test]
    fn three_samples_that_agree_are_enough() {
        assert_eq!(
            sampled(rates(None), [55.0, 55.1, 54.9, 1.0]),
            [55.0, 55.1, 54.9]
        );
    }

    #[test]
    fn an_opposed_copy_may_scatter_a_little_more_and_favours_neither_side() {
        let stops =
            |sampler, values: [f64; 3]| sampled(sampler, values.into_iter().cycle()).len() == 3;
        let opposed = || Sampler::for_opposed_rates(&Settings::default());
        for values in [[52.0, 51.3, 50.6], [45.0, 52.0, 45.0]] {
            assert!(stops(opposed(), values) && !stops(rates(None), values));
        }
        assert!(stops(opposed(), [52.0, 45.0, 52.0]));
        assert!(!stops(opposed(), [52.0, 48.0, 45.0]));
    }

    #[test]
    fn one_slow_sample_of_three_calls_for_more_only_in_a_mean() {
        let values = [55.3, 53.0, 55.2, 55.3, 55.3, 55.3];
        assert_eq!(sampled(rates(None), values).len(), 3);
        let mean = Sampler::for_rates(&Settings {
            mean: true,
            ..Settings::default()
        });
        assert!(sampled(mean, values).len() > 3);
    }

    #[test]
    fn samples_from_before_the_link_woke_up_are_dropped() {
        let values = [3.0, 14.0, 50.0, 55.0, 55.1, 55.0];
        assert_eq!(sampled(rates(None), values), [55.0, 55.1, 55.0]);
        let latencies = Sampler::for_latencies(&Settings::default());
        assert_eq!(
            sampled(latencies, [900.0, 600.0, 601.0, 600.0]),
            [600.0, 601.0, 600.0]
        );
    }

    #[test]
    fn a_dip_that_covers_two_of_the_first_three_samples_is_outvoted() {
        let samples = sampled(rates(None), [55.3, 54.1, 54.1, 55.3, 55.3, 55.3]);
        assert_eq!(stats::median(&samples), Some(55.3));
    }

    #[test]
    fn samples_that_disagree_end_at_the_time_cap() {
        let values = [50.0, 40.0, 45.0].into_iter().cycle();
        assert_eq!(sampled(rates(None), values).len(), 6);
    }

    #[test]
    fn a_given_count_is_followed_exactly() {
        for count in [1, 2, 3, 40] {
            let values = [50.0, 40.0].into_iter().cycle();
            assert_eq!(sampled(rates(Some(count)), values).len(), count as usize);
        }
    }
}
