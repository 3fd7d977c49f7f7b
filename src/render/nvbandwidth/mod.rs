//! nvbandwidth v0.11's own formats, for the programs that parse them.

mod json;
mod perf;
mod table;
mod text;

use super::words::{cuda_version, label, printable};
use crate::catalog::{TESTS, Test};
use crate::report::{Gpu, Host, Report, TestResult};

/// The release whose formats these are.
const VERSION: [u32; 3] = [0, 11, 0];

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
    Perf,
}

/// Is told how a run goes, and answers each time with what to print.
pub trait Printer {
    /// The machine is open, and nothing has been measured.
    fn start(&mut self, report: &Report, warnings: &[String]) -> String;
    /// A test is about to be measured. A waived test is not announced.
    fn running(&mut self, test: &Test) -> String;
    fn result(&mut self, report: &Report, test: &Test, result: &TestResult) -> String;
    /// `word` was given for a test, and names none.
    fn unknown(&mut self, word: &str) -> String;
    /// `error` says why the run as a whole failed, if it did.
    fn end(&mut self, error: Option<&str>) -> String;
}

/// With `perf_sums`, text has `&&&& PERF` lines in place of `SUM`.
pub fn printer(format: Format, verbose: bool, perf_sums: bool) -> Box<dyn Printer> {
    match format {
        Format::Text => Box::new(text::Text { verbose, perf_sums }),
        Format::Json => Box::new(json::Json::new(verbose)),
        Format::Perf => Box::<perf::Perf>::default(),
    }
}

/// The two lines of `--version`.
pub fn version() -> String {
    version_lines(None)
}

/// The tests that a job can be asked for. Parsers run all that are listed.
pub fn tests(several_ranks: bool) -> impl Iterator<Item = &'static Test> {
    let offered = move |t: &&Test| !t.is_sweep_only() && (several_ranks || !t.is_multinode());
    TESTS.iter().filter(offered)
}

pub fn list(several_ranks: bool) -> String {
    let entry = |test: &Test| {
        format!(
            "{}, {}:\n\t{}.\n",
            test.index,
            test.name,
            test.description()
        )
    };
    let entries: String = tests(several_ranks).map(entry).collect();
    format!("{}\nIndex, Name:\n\tDescription\n{entries}", version())
}

/// nvbandwidth's words for a test that does not exist.
pub fn not_found(word: &str) -> String {
    match word.parse::<i64>() {
        Ok(index) => format!("Testcase index {index} out of bound!"),
        Err(_) => format!("Testcase {} not found!", printable(word)),
    }
}

fn release() -> String {
    let [major, minor, patch] = VERSION;
    format!("v{major}.{minor}.{patch}")
}

/// ` (simulated)`, ` (stand-in)` or nothing.
fn suffix(report: &Report) -> String {
    label(report).map_or_default(|label| format!(" ({label})"))
}

fn built_from(report: Option<&Report>) -> String {
    let suffix = report.map_or_default(suffix);
    format!("linkgauge {}{suffix}", env!("CARGO_PKG_VERSION"))
}

fn version_lines(report: Option<&Report>) -> String {
    let (release, built_from) = (release(), built_from(report));
    format!("nvbandwidth Version: {release}\nBuilt from Git version: {built_from}\n")
}

/// The CUDA and driver versions of the first host.
fn driver(report: &Report) -> (u32, String) {
    let host = report.inventory.hosts.first();
    let cuda = host.and_then(|host| host.cuda_version).unwrap_or(0);
    let driver = host.and_then(|host| host.driver_version.as_deref());
    (cuda, printable(driver.unwrap_or("unknown")))
}

/// linkgauge uses no CUDA runtime, so that line repeats the driver's version.
fn driver_lines(report: &Report) -> String {
    let (code, driver) = driver(report);
    let cuda = format!("{} ({code})", cuda_version(code));
    format!(
        "CUDA Runtime Version: {cuda}\nCUDA Driver Version (API): {cuda}\nDriver Version: {driver}\n"
    )
}

fn is_confidential(report: &Report) -> bool {
    let mut gpus = report.inventory.gpus.iter();
    gpus.any(|gpu| gpu.confidential_computing == Some(true))
}

fn host_name(host: Option<&Host>) -> String {
    printable(host.map_or("", |host| &host.name))
}

/// A line for each GPU: a rank's `Process` line, or else what `plain` makes of index and device.
fn device_lines(report: &Report, plain: impl Fn(usize, &str) -> String) -> Vec<String> {
    let inventory = &report.inventory;
    let width = inventory.gpus.len().saturating_sub(1).to_string().len();
    let line = |(index, gpu): (usize, &Gpu)| {
        let name = printable(&gpu.name) + &suffix(report);
        let device = format!("{name} ({})", pci_address(gpu));
        let (host, ordinal) = (host_name(inventory.host_of(index)), gpu.ordinal);
        match gpu.rank {
            Some(rank) => format!("Process {rank:>width$} ({host}): device {ordinal}: {device}"),
            None => plain(index, &device),
        }
    };
    inventory.gpus.iter().enumerate().map(line).collect()
}

/// `00000000:1b:00` for `0000:1b:00.0`.
fn pci_address(gpu: &Gpu) -> String {
    let address = gpu.pci_address.as_deref().unwrap_or("0:00:00");
    let device = address.split('.').next().unwrap_or(address);
    format!("{:0>14}", printable(device).to_lowercase())
}

/// Each failure in words. Under a launcher, `on HOST, rank = N` makes DCGM blame that GPU, so it
/// is added only where the failures of the test point at a single one.
fn errors(report: &Report, result: &TestResult) -> Vec<String> {
    let failures = &result.failures;
    let in_all = |gpu: &&usize| failures.iter().all(|failure| failure.gpus.contains(gpu));
    let blame = |gpus: &[usize]| {
        let common: Vec<usize> = gpus.iter().filter(in_all).copied().collect();
        let ((&[gpu], _) | (_, &[gpu])) = (gpus, &common[..]) else {
            return None;
        };
        let rank = report.inventory.gpus.get(gpu)?.rank?;
        let host = host_name(report.inventory.host_of(gpu));
        Some(format!(" on {host}, rank = {rank}"))
    };
    let errors = failures.iter();
    errors
        .map(|f| printable(&f.message) + &blame(&f.gpus).unwrap_or_default())
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pci_addresses_have_an_eight_digit_domain_and_no_function() {
        let at = |address: &str| {
            pci_address(&Gpu {
                pci_address: Some(address.into()),
                ..Gpu::default()
            })
        };
        assert_eq!(at("0008:1B:00.0"), "00000008:1b:00");
        assert_eq!(at("10000:01:00.0"), "00010000:01:00");
    }
}
