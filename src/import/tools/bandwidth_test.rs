//! `bandwidthTest` of the CUDA samples, as text or with `--csv`.

use super::Tool;
use crate::catalog::{self, Crowd, Direction, Engine, Pattern, Ways};
use crate::import::collector::LoggedRun;
use crate::import::fatal::failure;
use crate::import::lines::{excerpt, is_ellipsis, word_after};
use crate::import::machine::Device;
use crate::report::{Cell, FailureKind, TestResult, Unit};

const PROGRAM: &str = "bandwidthTest";
const TO_DEVICE: Pattern = Pattern::Host(Direction::ToDevice, Ways::One, Crowd::Alone);
const TO_HOST: Pattern = Pattern::Host(Direction::ToHost, Ways::One, Crowd::Alone);

pub(super) struct BandwidthTest {
    run: LoggedRun,
    /// The table that is being read, unless it is left out.
    pattern: Option<Pattern>,
    /// GB/s for each of the table's units, once its header has come.
    scale: Option<f64>,
    /// A heading has come, and no row since.
    awaits_row: bool,
    tests: Vec<TestResult>,
}

fn heading(line: &str) -> Option<(Pattern, &str)> {
    let (name, devices) = line.split_once(" Bandwidth, ")?;
    let pattern = match name {
        "Host to Device" => TO_DEVICE,
        "Device to Host" => TO_HOST,
        _ => (name == "Device to Device").then_some(Pattern::LocalCopy)?,
    };
    Some((pattern, devices.split(' ').next()?))
}

fn is_banner(line: &str) -> bool {
    line.starts_with("[CUDA Bandwidth Test]")
}

pub(super) fn opens(line: &str) -> bool {
    is_banner(line) || heading(line).is_some() || line.starts_with("bandwidthTest-")
}

/// Its megabytes are 2^20 bytes, and its seconds 1,024 ms.
fn scale(line: &str) -> Option<f64> {
    let megabytes = line.contains("MB/s").then_some(1.024e-3);
    megabytes.or(line.contains("GB/s").then_some(1.0))
}

impl BandwidthTest {
    pub fn new(label: &str) -> Self {
        let mut run = LoggedRun::new(PROGRAM, label);
        (run.settings.without_warm_up, run.machine.partial, run.gpus) = (true, true, 1);
        Self {
            run,
            pattern: None,
            scale: None,
            awaits_row: false,
            tests: Vec::new(),
        }
    }

    fn begin(&mut self, pattern: Pattern, devices: &str) {
        self.pattern = (devices == "1").then_some(pattern);
        if self.pattern.is_none() {
            self.run
                .note("Sums over several GPUs were left out. Run it with `--device=N` for each.");
        }
    }

    fn leave_out_pageable(&mut self) {
        self.pattern.take_if(|it| *it != Pattern::LocalCopy);
        self.run
            .note("Copies of pageable memory measure the CPU, and were left out.");
    }

    fn add(&mut self, size: &str, rate: &str) -> Option<()> {
        let (size, value) = (size.parse::<u64>().ok()?, rate.parse::<f64>().ok());
        // Every version prints one decimal.
        let value = value
            .filter(|it| (0.0..1e9).contains(it) && rate.contains('.') && !rate.ends_with('.'))?;
        self.awaits_row = false;
        let test = catalog::by_pattern(self.pattern?, Engine::Ce, false)?;
        // It counts a local copy's read and its write.
        let counted = if test.pattern == Pattern::LocalCopy {
            0.5
        } else {
            1.0
        };
        let mut result = TestResult::new(test.name, test.unit(), 1, 1);
        result.cells.push(Cell {
            value: value * self.scale? * counted,
            size: Some(size),
            ..Cell::default()
        });
        (self.tests.len() < 1 << 12).then(|| self.tests.push(result))
    }

    /// Reads `H2D-Pinned, Bandwidth = 12.3 GB/s, Time = 0.002 s, Size = 32000000 bytes, NumDevsUsed = 1`.
    fn record(&mut self, line: &str) -> Option<()> {
        let kinds = [
            ("H2D", TO_DEVICE),
            ("D2H", TO_HOST),
            ("D2D", Pattern::LocalCopy),
        ];
        let (_, pattern) = kinds.into_iter().find(|it| line.starts_with(it.0))?;
        self.begin(pattern, word_after(line, "NumDevsUsed =")?);
        if line.contains("-Paged") {
            self.leave_out_pageable();
        }
        self.scale = scale(line);
        self.add(
            word_after(line, "Size =")?,
            word_after(line, "Bandwidth =")?,
        )
    }
}

impl Tool for BandwidthTest {
    fn run(&mut self) -> &mut LoggedRun {
        &mut self.run
    }

    fn line(&mut self, line: &str) -> bool {
        let device = line
            .strip_prefix("Device ")
            .and_then(|it| it.split_once(": "));
        if let Some((pattern, devices)) = heading(line) {
            self.begin(pattern, devices);
            (self.scale, self.awaits_row) = (None, true);
        } else if let Some(record) = line.strip_prefix("bandwidthTest-") {
            self.record(record);
        } else if let Some((ordinal, name)) = device.and_then(|it| Some((it.0.parse().ok()?, it.1)))
        {
            let name = excerpt(name);
            self.run.machine.add(
                0,
                Device {
                    name,
                    ordinal,
                    ..Device::default()
                },
            );
        } else if is_ellipsis(line) {
            self.pattern = None;
        } else if line.starts_with("PAGEABLE") {
            self.leave_out_pageable();
        } else if line.starts_with("Transfer Size") {
            self.scale = scale(line);
        } else if line == "Result = FAIL" {
            let mut test = TestResult::new(PROGRAM, Unit::GigabytesPerSecond, 0, 0);
            test.fail(failure(FailureKind::Error, format!("The log says: {line}")));
            self.tests.push(test);
        } else {
            let words = Vec::from_iter(line.split_ascii_whitespace().take(3));
            return matches!(words[..], [size, rate] if self.add(size, rate).is_some());
        }
        true
    }

    fn is_restarted_by(&self, line: &str) -> bool {
        is_banner(line)
    }

    fn tests(&mut self) -> Vec<TestResult> {
        if self.awaits_row || self.tests.is_empty() && self.scale.is_none() {
            self.run
                .cut_short("The output of bandwidthTest is cut off.".to_owned());
        }
        std::mem::take(&mut self.tests)
    }
}
