//! nvbandwidth's JSON format.

use serde::Deserialize;
use serde::de::{Deserializer, Error, Visitor};

use super::{Matrix, PrintedTest, Session};
use crate::catalog::{self, Pattern, Test, Ways};
use crate::import::collector::Collector;
use crate::import::lines::excerpt;

#[derive(Default, Deserialize)]
#[serde(default)]
pub(in crate::import) struct Json {
    version: Option<String>,
    git_version: String,
    #[serde(rename = "Driver Version")]
    driver: Option<String>,
    #[serde(rename = "CUDA Driver API Version")]
    cuda: Option<u32>,
    #[serde(rename = "GPU Device list")]
    devices: Vec<String>,
    error: Option<String>,
    warning: String,
    testcases: Vec<Testcase>,
}

#[derive(Deserialize)]
struct Testcase {
    name: String,
    status: String,
    #[serde(default)]
    waiver_reason: String,
    #[serde(default)]
    bandwidth_matrix: Vec<Vec<PrintedValue>>,
}

/// A number in a string, or `N/A`.
struct PrintedValue(Option<f64>);

impl<'de> Deserialize<'de> for PrintedValue {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_str(Self(None))
    }
}

impl Visitor<'_> for PrintedValue {
    type Value = Self;

    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("a number in a string, or \"N/A\"")
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<Self, E> {
        match text {
            "N/A" => Ok(self),
            _ => (text.parse().map(Some).map(Self))
                .map_err(|_| E::custom(format!("{text:?} is not a number"))),
        }
    }
}

impl Json {
    pub fn read(self, session: &mut Session, collector: &mut Collector) {
        let machine = &mut session.run.machine;
        machine.version = self.version.as_deref().map(excerpt);
        machine.driver = self.driver.as_deref().map(excerpt);
        machine.build = excerpt(&self.git_version);
        machine.cuda = self.cuda;
        for device in &self.devices {
            session.add_device(device);
        }
        session.warn(&self.warning);
        let error = self.error.as_deref().map(str::trim_ascii);
        let fatal = error.filter(|error| !error.is_empty() && !error.contains("Testcase "));
        for case in &self.testcases {
            match (
                catalog::by_name(&case.name),
                case.status.to_ascii_lowercase().as_str(),
            ) {
                (Some(test), "passed") => case.record(test, session, collector),
                (Some(test), "waived") => session.waive(test, &case.waiver_reason, collector),
                (test, "error" | "running") => {
                    session.fail(
                        test,
                        fatal.unwrap_or(&format!("status {}", case.status)),
                        collector,
                    );
                }
                (None, _) => session.skip_unknown(&case.name, true),
                (Some(test), _) => {
                    let status = excerpt(&case.status);
                    (session.run).cut_short(format!(
                        "{} has the status {status:?}, and was left out.",
                        test.name
                    ));
                }
            }
        }
        if let Some(error) = fatal.filter(|_| !session.run.failed) {
            session.fail(None, error, collector);
        }
    }
}

impl Testcase {
    fn record(&self, test: &Test, session: &mut Session, collector: &mut Collector) {
        let rows = &self.bandwidth_matrix[..];
        let columns = rows.first().map_or(0, Vec::len);
        let machine = &session.run.machine;
        let gpus = if test.pattern == Pattern::Bisect {
            rows.len()
        } else {
            columns
        };
        // Under MPI, the first rank alone runs some tests, on the GPUs that it can see.
        let is_narrow = !machine.has_ranks() && gpus < machine.listed();
        let height = test.shape(gpus).0;
        // A test with three matrices stacks them.
        let is_total = matches!(test.pattern, Pattern::Peer(_, Ways::Both)) && rows.len() > height;
        let count = if is_total { 3 } else { 1 };
        if gpus == 0
            || is_narrow
            || rows.len() != count * height
            || rows.iter().any(|row| row.len() != columns)
        {
            return (session.run)
                .cut_short(format!("The matrix of {} lacks rows or cells.", test.name));
        }
        let mut matrices = rows.chunks(height).map(|rows| {
            let mut matrix = Matrix {
                rows: rows.len(),
                columns,
                cells: Vec::new(),
            };
            for (row, values) in rows.iter().enumerate() {
                (values.iter().zip(0..))
                    .for_each(|(value, column)| matrix.push(row, column, value.0));
            }
            matrix
        });
        let printed = PrintedTest {
            main: matrices.next_back().unwrap_or_default(),
            flows: [(); 2].map(|()| matrices.next().unwrap_or_default()),
            is_total,
        };
        session.record(test, &printed, gpus, collector);
        let before_the_fix = session
            .version(collector)
            .is_some_and(|version| version <= (0, 8));
        if test.is_multinode() && before_the_fix && session.run.machine.listed() > 1 {
            let why = "Up to v0.8, nvbandwidth with -j puts every rank of a host on GPU 0, so these \
                results are not those of the links. Run it again without -j";
            session.distrust(test, why, collector);
        }
    }
}
