//! The lines that one test prints as text, and whether they are all there.

use super::{Matrix, PrintedTest, Session};
use crate::catalog::{Pattern, Test};
use crate::import::MAX_GPUS;
use crate::import::collector::Collector;

/// The lines of one test.
#[derive(Default)]
pub(super) struct Block {
    /// A line with results that fits no matrix has come.
    pub has_unread_row: bool,
    pub first_line: usize,
    pub test: Option<&'static Test>,
    /// The name of its test, if the catalog lacks that.
    pub unknown: Option<String>,
    pub title: String,
    pub printed: PrintedTest,
    /// The direction that is being read, in a test with three matrices.
    pub flow: Option<usize>,
    /// The least label that the next row can have.
    pub next_row: usize,
    /// One more than the highest rank in a label such as `0->4`.
    ranks: usize,
    pub sum: Option<f64>,
}

impl Block {
    pub fn matrix(&mut self) -> &mut Matrix {
        let PrintedTest { main, flows, .. } = &mut self.printed;
        self.flow
            .and_then(|flow| flows.get_mut(flow))
            .unwrap_or(main)
    }

    /// Takes a row only if every cell is there to its last digit.
    pub fn row(&mut self, line: &str) -> Option<()> {
        let (partner, mut words) = match line.split_once('>') {
            Some((rank, rest)) => (Some(rank.strip_suffix('-')?), rest.split_ascii_whitespace()),
            None => (None, line.split_ascii_whitespace()),
        };
        let label: usize = words
            .next()?
            .parse()
            .ok()
            .filter(|&label| label < MAX_GPUS)?;
        let row = partner.map_or(Some(label), |rank| rank.trim_ascii().parse().ok())?;
        if row < self.next_row || row >= MAX_GPUS {
            return None;
        }
        let matrix = self.matrix();
        let (before, mut columns) = (matrix.cells.len(), 0);
        let whole = words.all(|word| {
            columns += 1;
            let value = hundredths(word);
            matrix.push(row, columns - 1, value);
            value.is_some() || word == "N/A"
        });
        if !whole || columns != matrix.columns || columns == 0 {
            matrix.cells.truncate(before);
            return None;
        }
        matrix.rows += 1;
        (self.next_row, self.ranks) = (row + 1, self.ranks.max(label.max(row) + 1));
        Some(())
    }
}

/// A result as it is printed, with two decimals.
pub(in crate::import) fn hundredths(word: &str) -> Option<f64> {
    match word.as_bytes() {
        [whole @ .., b'.', tenth, hundredth] if (1..13).contains(&whole.len()) => {
            let mut digits = whole.iter().chain([tenth, hundredth]);
            let add =
                |sum: u64, &digit: &u8| Some(sum * 10 + u64::from(char::from(digit).to_digit(10)?));
            Some(digits.try_fold(0, add)? as f64 / 100.0)
        }
        _ => None,
    }
}

/// The number of columns in a header such as `0 1 2 3`.
pub(in crate::import) fn columns_in_header(line: &str) -> Option<usize> {
    let mut words = line.split_ascii_whitespace();
    words.try_fold(0, |column: usize, word| {
        (word.parse() == Ok(column)).then_some(column + 1)
    })
}

impl Session {
    pub(super) fn close(&mut self, mut block: Block, collector: &mut Collector) {
        let line = block.first_line;
        if let Some(name) = &block.unknown {
            return self.skip_unknown(name, block.printed.main.rows > 0);
        }
        if block.printed.main.rows == 0 {
            let announced = block.test.is_some() || !block.title.is_empty();
            if announced && !self.run.failed {
                let name = block.test.map_or("a test", |test| test.name);
                self.run.cut_short(format!(
                    "The results of {name} (line {line}) are missing or cut off."
                ));
            }
            return;
        }
        let matrix = &block.printed.main;
        let Some(test) = block
            .test
            .or_else(|| self.guess(&block.title, matrix, self.version(collector)))
        else {
            return self.run.note(
                "A matrix that names no known test was left out; put `Running NAME.` above it.",
            );
        };
        let machine = &self.run.machine;
        let known = machine.listed().max(self.run.gpus);
        let mut gpus = known.max(if test.pattern == Pattern::Bisect {
            block.ranks
        } else {
            matrix.columns
        });
        // Under MPI, the first rank alone runs the other tests, on the GPUs that it can see.
        if machine.has_ranks() && !test.is_multinode() && matrix.columns < known {
            let first_host = machine.devices.get(&0).map(|device| &device.host);
            let is_rank = |gpu| {
                (machine.devices.get(&gpu))
                    .is_some_and(|device| device.ordinal == gpu && Some(&device.host) == first_host)
            };
            if !(0..matrix.columns).all(is_rank) {
                return self.run.note(format!(
                    "{} ran on GPUs that are not the ranks', and was left out.",
                    test.name
                ));
            }
            gpus = matrix.columns;
        }
        let (rows, columns) = test.shape(gpus);
        let total: f64 = matrix.cells.iter().map(|(_, value)| value).sum();
        let rounding = 0.01 * (matrix.cells.len() + 1) as f64;
        let name = test.name;
        if matrix.rows < rows || matrix.columns < columns {
            self.run.cut_short(format!(
                "The matrix of {name} (line {line}) is cut off: {} x {} of its {rows} x {columns} cells are there.",
                matrix.rows, matrix.columns
            ));
        } else if let Some(sum) = block
            .sum
            .take()
            .filter(|sum| (sum - total).abs() > rounding)
        {
            // Without a list of devices, only the sum shows that columns were cut off.
            let slow_cell = 0.2 * total / matrix.cells.len() as f64;
            self.run.interrupted |= sum - total > slow_cell && known == 0;
            self.run.note(format!(
                "The cells of {name} (line {line}) add up to {total:.2}, but its SUM line says {sum:.2}: \
                 columns are missing, or the log was edited."
            ));
        }
        self.record(test, &block.printed, gpus, collector);
    }
}
