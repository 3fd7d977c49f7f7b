//! nvbandwidth's perf format: a line for each cell.

use super::{PrintedTest, Session};
use crate::catalog::{self, Pattern, Test, Ways};
use crate::import::MAX_GPUS;
use crate::import::collector::Collector;
use crate::report::Position;

#[derive(Default)]
pub(super) struct Perf {
    /// The test that is being read, with its results so far.
    test: Option<(&'static Test, Vec<(Position, f64)>)>,
    /// The closing line is still to come.
    pub is_open: bool,
}

impl Perf {
    /// Reads `nvbandwidth/NAME/GPU0/GPU1 395.08 +GB/s`.
    pub fn line(
        &mut self,
        line: &str,
        session: &mut Session,
        collector: &mut Collector,
    ) -> Option<()> {
        let mut words = line.strip_prefix("nvbandwidth/")?.split(['/', ' ']);
        let name = words.next()?;
        let Some(test) = catalog::by_name(name) else {
            session.skip_unknown(name, true);
            self.is_open = true;
            return Some(());
        };
        let mut gpu = || {
            words
                .next()?
                .strip_prefix("GPU")?
                .parse()
                .ok()
                .filter(|&gpu| gpu < MAX_GPUS)
        };
        let at = Position {
            row: gpu()?,
            column: gpu()?,
        };
        let (value, _unit) = (words.next()?.parse().ok()?, words.next()?);
        if self
            .test
            .as_ref()
            .is_some_and(|(known, _)| known.index != test.index)
        {
            self.close(session, collector);
        }
        self.test
            .get_or_insert((test, Vec::new()))
            .1
            .push((at, value));
        self.is_open = true;
        Some(())
    }

    pub fn close(&mut self, session: &mut Session, collector: &mut Collector) {
        let Some((test, mut values)) = self.test.take() else {
            return;
        };
        let mut printed = PrintedTest {
            is_total: matches!(test.pattern, Pattern::Peer(_, Ways::Both)),
            ..PrintedTest::default()
        };
        let mut gpus = session.run.gpus;
        values.sort_by_key(|&(at, _)| at);
        for same_cell in values.chunk_by(|one, other| one.0 == other.0) {
            let PrintedTest {
                main,
                flows: [first, second],
                is_total,
            } = &mut printed;
            let matrices = if *is_total {
                vec![first, second, main]
            } else {
                vec![main]
            };
            for (matrix, &(at, value)) in matrices.into_iter().zip(same_cell) {
                gpus = gpus.max(at.row.max(at.column) + 1);
                matrix.push(at.row, at.column, Some(value));
            }
        }
        session.record(test, &printed, gpus, collector);
    }

    pub fn has_values(&self) -> bool {
        self.test.is_some()
    }
}
