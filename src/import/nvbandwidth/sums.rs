//! `SUM` lines without their matrices, as `grep SUM` leaves them. Each cell gets the mean.

use super::{PrintedTest, Session};
use crate::catalog::{self, Pattern, Test};
use crate::import::collector::Collector;

/// The key of a `SUM` line without the part that names one of three matrices, and that part.
pub(super) fn split_key(key: &str) -> (&str, Option<&str>) {
    let parts = ["_read1", "_read2", "_write1", "_write2", "_total"];
    let split = |part: &&'static str| Some((key.strip_suffix(part)?, Some(*part)));
    parts.iter().find_map(split).unwrap_or((key, None))
}

#[derive(Default)]
pub(super) struct Sums(Vec<(&'static Test, f64, bool)>);

impl Sums {
    pub fn add(&mut self, key: &str, sum: f64, session: &mut Session, collector: &mut Collector) {
        let (name, part) = split_key(key);
        match catalog::by_name(name) {
            None => session.skip_unknown(name, true),
            Some(test) if part.is_none_or(|part| part == "_total") => {
                if self.0.iter().any(|known| known.0.index == test.index) {
                    self.close(session, collector);
                }
                self.0.push((test, sum, part.is_some()));
            }
            Some(_) => {}
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn close(&mut self, session: &mut Session, collector: &mut Collector) {
        let sums = std::mem::take(&mut self.0);
        let has = |name| sums.iter().any(|it| it.0.name == name);
        // From v0.10 on, a full run follows its local copy with one by kernel.
        let is_full = has("host_to_device_memcpy_sm") && has("host_device_latency_sm");
        if is_full && has("device_local_copy") && !has("device_local_copy_sm") {
            session.version_hint.get_or_insert((0, 8));
        }
        let shown = Some(session.run.machine.listed().max(session.run.gpus)).filter(|&it| it > 0);
        for &(test, sum, is_total) in &sums {
            // The declared count is that of one host.
            let declared = collector.hints.gpus.filter(|_| !test.is_multinode());
            let gpus = shown
                .or(declared)
                .filter(|&it| it <= 128 && test.pattern != Pattern::Bisect);
            let Some(gpus) = gpus.filter(|_| !test.is_multicast()) else {
                let why = "A SUM line adds up all GPUs, and the log does not show how many there \
                    were. Give their number with --expect-gpus, or paste the matrices";
                session.distrust(test, why, collector);
                continue;
            };
            let (rows, columns) = test.shape(gpus);
            let is_square = test.shape(2) == (2, 2);
            let places = (0..rows).flat_map(|row| (0..columns).map(move |column| (row, column)));
            let places = Vec::from_iter(places.filter(|(row, column)| !is_square || row != column));
            let mut printed = PrintedTest {
                is_total,
                ..PrintedTest::default()
            };
            for &(row, column) in &places {
                printed
                    .main
                    .push(row, column, Some(sum / places.len() as f64));
            }
            session.run.note(
                "Only SUM lines are shown, so each cell holds the mean of its matrix. One slow \
                 GPU can hide in a mean: paste the matrices to see each.",
            );
            collector.charge(places.len());
            session.record(test, &printed, gpus, collector);
        }
    }
}
