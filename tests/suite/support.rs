//! Runs the binary, or the runner on given devices.

use std::io::Write;
use std::process::Command;
use std::sync::Arc;

use linkgauge::catalog;
use linkgauge::gpu::sim::Machine;
use linkgauge::gpu::{Answer, Call, Clock, Device, GpuError};
use linkgauge::measure::{Measured, Runner};
use linkgauge::plan::{Scope, plan};
use linkgauge::ranks::{Slot, Workers, roster};
use linkgauge::report::{Cell, Inventory, Report, Settings, TestResult};
use tempfile::NamedTempFile;

/// The binary under test. `LINKGAUGE_BINARY` names it where the tests have been moved.
pub fn binary() -> String {
    std::env::var("LINKGAUGE_BINARY").unwrap_or(env!("CARGO_BIN_EXE_linkgauge").into())
}

/// The binary, with arguments that are split at white space.
pub fn linkgauge(arguments: &str) -> Command {
    let mut command = Command::new(binary());
    command.args(arguments.split_whitespace());
    command
}

#[derive(Debug)]
pub struct Ran {
    /// -1 after death by a signal.
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl From<std::process::Output> for Ran {
    fn from(output: std::process::Output) -> Self {
        Self {
            code: output.status.code().unwrap_or(-1),
            stdout: String::from_utf8(output.stdout).unwrap(),
            stderr: String::from_utf8(output.stderr).unwrap(),
        }
    }
}

impl Ran {
    pub fn report(&self) -> Report {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}: {self:?}"))
    }
}

pub fn ran(command: &mut Command) -> Ran {
    command.output().unwrap().into()
}

pub fn run(arguments: &str) -> Ran {
    ran(&mut linkgauge(arguments))
}

/// Runs on the simulated machine that this TOML describes.
pub fn run_on(machine: &str, arguments: &str) -> Ran {
    let file = file_with(".toml", machine);
    ran(linkgauge(arguments).arg("--simulate").arg(file.path()))
}

pub fn file_with(suffix: &str, text: &str) -> NamedTempFile {
    let mut file = NamedTempFile::with_suffix(suffix).unwrap();
    file.write_all(text.as_bytes()).unwrap();
    file
}

pub fn test_named<'a>(report: &'a Report, name: &str) -> &'a TestResult {
    let test = report.tests.iter().find(|test| test.name == name);
    test.unwrap_or_else(|| panic!("no test {name}"))
}

pub fn cell_at(test: &TestResult, row: usize, column: usize) -> Option<&Cell> {
    test.cells
        .iter()
        .find(|cell| (cell.row, cell.column) == (row, column))
}

/// A runner without the command line around it.
pub struct Bench {
    pub runner: Runner,
    pub inventory: Inventory,
}

impl Bench {
    /// Drives all the devices from one process.
    pub fn new(devices: Vec<Box<dyn Device>>, clock: Arc<dyn Clock>, settings: Settings) -> Self {
        let slots = devices
            .into_iter()
            .map(|device| Slot { device, rank: None });
        let mut workers = Workers::new(slots.collect(), clock, 0.0, Arc::default());
        let mut inventory = roster(&mut workers);
        let gpus = Scope::whole(&inventory).gpus;
        let runner = Runner::open(workers, &mut inventory, &gpus, settings);
        Self { runner, inventory }
    }

    pub fn simulated(machine: &Machine, settings: Settings) -> Self {
        let devices = (0..machine.gpu_count()).map(|gpu| machine.device(gpu, 0));
        Self::new(devices.collect(), machine.clock(), settings)
    }

    /// The outcome of each load of the test. Empty if the test is waived.
    pub fn measure(&mut self, test: &str, size: u64) -> Vec<Measured> {
        let test = catalog::by_name_or_index(test).unwrap();
        let loads = plan(test, &self.inventory, &Scope::whole(&self.inventory)).unwrap_or_default();
        let measure = |load| self.runner.measure(&[load], size, &self.inventory);
        loads.into_iter().flat_map(measure).collect()
    }

    /// The outcome of each of these tests, on a bench with one GPU.
    pub fn measure_in_turns(&mut self, tests: &[&str], size: u64) -> Vec<Measured> {
        let scope = Scope::whole(&self.inventory);
        let loads = |test| {
            plan(
                catalog::by_name_or_index(test).unwrap(),
                &self.inventory,
                &scope,
            )
        };
        let loads = Vec::from_iter(tests.iter().map(|test| loads(test).unwrap()));
        let waves = Vec::from_iter(loads.iter().map(|wave| (&wave[..], size)));
        (self.runner.measure_in_turns(&waves, &self.inventory, true)).concat()
    }
}

/// A device whose calls first go through `tamper`, which gives the calls to make in their place.
pub struct Tampered<F> {
    pub device: Box<dyn Device>,
    pub tamper: F,
}

impl<F: FnMut(&Call) -> Vec<Call> + Send> Device for Tampered<F> {
    fn call(&mut self, call: &Call) -> Result<Answer, GpuError> {
        let mut answers = self.device.batch(&(self.tamper)(call))?;
        Ok(answers.pop().unwrap_or(Answer::Done))
    }
}
