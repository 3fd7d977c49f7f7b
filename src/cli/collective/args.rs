//! nccl-tests' flags.

use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgAction, value_parser};

use crate::catalog::collective::{Collective, Datatype, Reduction};
use crate::cli::Error;
use crate::cli::args::{Judging, size};
use crate::cli::connect::{setup_time, setup_timeout};
use crate::cli::output::OutputArgs;
use crate::measure::collective::Setup;

#[derive(clap::Args)]
pub(in crate::cli) struct NcclArgs {
    /// NCCL's library, or a folder or Python environment that holds it [default: the system's]
    #[arg(long, value_name = "PATH", env = "LINKGAUGE_NCCL")]
    nccl: Option<PathBuf>,
    /// The limit for joining, connecting and teardown, such as 900 or 15m [default: LINKGAUGE_SETUP_TIMEOUT, or 5m and more for many ranks; 45s for a pair in the check of the network]
    #[arg(long, value_name = "TIME", value_parser = setup_time)]
    setup_timeout: Option<Duration>,
}

impl NcclArgs {
    pub fn setup(&self) -> Result<Setup, Error> {
        Ok(Setup {
            library: self.nccl.clone(),
            timeout: self.setup_timeout.or(setup_timeout()?),
            ..Setup::default()
        })
    }
}

#[derive(clap::Args)]
#[command(
    args_override_self = true,
    infer_long_args = true,
    mut_arg("output", |output| output.short(None)),
    after_help = "NCCL_TESTS_SPLIT, NCCL_TESTS_SPLIT_MASK, NCCL_TESTS_DEVICE, NCCL_TESTS_MIN_BW and NCCL_TESTS_ALLTOALLV_* apply as in nccl-tests."
)]
pub(in crate::cli) struct Args {
    /// all_reduce, all_gather, reduce_scatter, broadcast, reduce, alltoall, gather, scatter, sendrecv, hypercube, or all for these ten; also alltoallv
    #[arg(value_name = "NAME", required = true, value_parser = collectives)]
    pub(super) names: Vec<&'static [Collective]>,
    /// The first size
    #[arg(short = 'b', long, value_name = "SIZE", default_value = "32M", value_parser = size)]
    pub(super) minbytes: u64,
    /// The last size
    #[arg(short = 'e', long, value_name = "SIZE", default_value = "32M", value_parser = size)]
    pub(super) maxbytes: u64,
    /// Above 1, multiply each size by this
    #[arg(short = 'f', long, value_name = "FACTOR", default_value_t = 1)]
    pub(super) stepfactor: u64,
    /// Otherwise, add this to each size
    #[arg(short = 'i', long, value_name = "SIZE", default_value = "1M", value_parser = size)]
    pub(super) stepbytes: u64,
    /// GPUs for each thread
    #[arg(short = 'g', long, value_name = "COUNT", default_value_t = 1, value_parser = value_parser!(u16).range(1..))]
    pub(super) ngpus: u16,
    /// Threads; each process drives -t times -g GPUs
    #[arg(short = 't', long, value_name = "COUNT", default_value_t = 1, value_parser = value_parser!(u16).range(1..))]
    pub(super) nthreads: u16,
    /// Timed iterations
    #[arg(short = 'n', long, value_name = "COUNT", default_value_t = 20, value_parser = value_parser!(u32).range(1..))]
    pub(super) iters: u32,
    /// Untimed iterations at each size
    #[arg(
        short = 'w',
        long = "warmup_iters",
        value_name = "COUNT",
        default_value_t = 1
    )]
    pub(super) warmup_iters: u32,
    /// Operations in each iteration, as one group
    #[arg(short = 'm', long = "agg_iters", value_name = "COUNT", default_value_t = 1, value_parser = value_parser!(u32).range(1..=100_000))]
    pub(super) agg_iters: u32,
    /// Sweeps; 0 goes on until interrupted
    #[arg(
        short = 'N',
        long = "run_cycles",
        value_name = "COUNT",
        default_value_t = 1
    )]
    pub(super) run_cycles: u64,
    /// Checks of each result
    #[arg(short = 'c', long, value_name = "COUNT", default_value_t = 1)]
    pub(super) check: u32,
    /// int8, uint8, int32, uint32, int64, uint64, half, float, double, bfloat16, f8e4m3, f8e5m2, or all
    #[arg(short = 'd', long, value_name = "TYPE", default_value = "float", value_parser = datatypes)]
    pub(super) datatype: &'static [Datatype],
    /// sum, prod, max, min, avg, mulsum, or all
    #[arg(short = 'o', long, value_name = "OPERATION", default_value = "sum", value_parser = reductions)]
    pub(super) op: &'static [Reduction],
    /// The root's rank; -1 or all takes each in turn
    #[arg(short = 'r', long, value_name = "RANK", default_value = "0", allow_negative_numbers = true, value_parser = root)]
    pub(super) root: Root,
    /// Capture the iterations as a CUDA graph, and launch it this often
    #[arg(short = 'G', long, value_name = "COUNT", default_value_t = 0)]
    pub(super) cudagraph: u32,
    /// The time to report: 0 rank 0's, 1 the mean, 2 the least, 3 the most
    #[arg(short = 'a', long, value_name = "0-3", default_value_t = 1, value_parser = value_parser!(u8).range(..=3))]
    pub(super) average: u8,
    /// After each iteration: 0 go on, 1 wait and meet, 2 wait, 3 wait and meet with the clock stopped
    #[arg(short = 'z', long, value_name = "0-3", default_value_t = 0, value_parser = value_parser!(u8).range(..=3))]
    pub(super) blocking: u8,
    /// Register the buffers: 0 no, 1 locally, 2 as symmetric windows
    #[arg(short = 'R', long = "local_register", value_name = "0-2", default_value_t = 0, value_parser = value_parser!(u8).range(..=2))]
    pub(super) local_register: u8,
    /// Abort a loop that takes longer; 0 is four times what it should take, and a minute or more
    #[arg(short = 'T', long, value_name = "SECONDS", default_value_t = 0)]
    pub(super) timeout: u32,
    /// Also write nccl-tests' own JSON, to a name that ends in .json
    #[arg(short = 'J', long = "output_file", aliases = ["ou", "out", "outp", "outpu"], value_name = "FILE", value_parser = json_file)]
    pub output_file: Option<PathBuf>,
    /// Time each iteration too, and list the slowest
    #[arg(
        short = 'I',
        long = "per_iter_timing",
        value_name = "0-1",
        default_value_t = 0,
        allow_negative_numbers = true
    )]
    pub(super) per_iter_timing: i32,
    /// Leave the first iterations out of the summary of -I
    #[arg(
        short = 'K',
        long = "per_iter_skip",
        value_name = "COUNT",
        default_value_t = 0,
        allow_negative_numbers = true
    )]
    pub(super) per_iter_skip: i64,
    /// Show the time to queue an operation, in place of the time to complete it
    #[arg(short = 'C', long = "report_cputime", value_name = "0-1", default_value = "0", action = ArgAction::Set, value_parser = switch)]
    pub(super) report_cputime: bool,
    /// End each row with the local time
    #[arg(short = 'S', long = "report_timestamps", value_name = "0-1", default_value = "0", action = ArgAction::Set, value_parser = switch)]
    pub(super) report_timestamps: bool,
    /// Show the GPU memory that NCCL and the buffers take
    #[arg(short = 'M', long, value_name = "0-1", default_value = "0", action = ArgAction::Set, value_parser = switch)]
    pub(super) memory: bool,
    /// Join from all threads at once, which linkgauge always does
    #[arg(short = 'p', long = "parallel_init", value_name = "0-1", default_value = "0", action = ArgAction::Set, value_parser = switch)]
    pub(super) parallel_init: bool,
    /// Run on CUDA's default stream
    #[arg(short = 'y', long = "stream_null", value_name = "0-1", default_value = "0", action = ArgAction::Set, value_parser = switch)]
    pub(super) stream_null: bool,
    /// Shift the buffers by this many elements
    #[arg(short = 'u', long, value_name = "COUNT", default_value_t = 0)]
    pub(super) unalign: u32,
    /// NCCL's policy for thread blocks: 0 default, 1 efficiency, 2 zero [default: not set]
    #[arg(short = 'x', long = "cta_policy", value_name = "0-2", allow_negative_numbers = true, value_parser = value_parser!(i8).range(-1..=2))]
    pub(super) cta_policy: Option<i8>,
    /// Only 0, which is NCCL's own collectives
    #[arg(
        short = 'D',
        long = "device_implementation",
        value_name = "NUMBER",
        default_value_t = 0
    )]
    pub(super) device_implementation: u32,
    /// Thread blocks of a device implementation; no effect with -D 0
    #[arg(
        short = 'V',
        long = "device_cta_count",
        value_name = "COUNT",
        default_value_t = 16
    )]
    pub(super) device_cta_count: u32,
    #[command(flatten)]
    pub(super) nccl: NcclArgs,
    /// Run on a simulated machine: hgx-h100, hgx-a100, pcie-4x, gh200, gb200-nvl72, or a TOML file
    #[arg(long, value_name = "MACHINE")]
    pub simulate: Option<String>,

    /// Started through a link such as `all_reduce_perf`.
    #[arg(long, hide = true)]
    pub as_nccl_tests: bool,
    #[command(flatten)]
    pub judging: Judging,
    #[command(flatten)]
    pub output: OutputArgs,
}

/// `None` is each rank in turn.
type Root = Option<usize>;

fn switch(word: &str) -> Result<bool, &'static str> {
    word.parse::<i32>().map(|it| it != 0).or(Err("give 0 or 1"))
}

/// The one with this name, or all of them.
fn one_or_all<T: Copy>(
    word: &str,
    all: &'static [T],
    name: fn(T) -> &'static str,
) -> Result<&'static [T], String> {
    let named = all
        .iter()
        .find(|&&it| name(it) == word)
        .map(std::slice::from_ref);
    named.or((word == "all").then_some(all)).ok_or_else(|| {
        let names: Vec<_> = all.iter().copied().map(name).collect();
        format!("choose from {}, or all", names.join(", "))
    })
}

fn collectives(word: &str) -> Result<&'static [Collective], String> {
    let name = word.trim_suffix("_perf");
    match (name, Collective::ALL) {
        // Its speed is not judged, so it would leave every run without a verdict.
        ("all", [even @ .., Collective::AllToAllV]) => Ok(even),
        (_, all) => one_or_all(name, all, Collective::name),
    }
}

fn datatypes(word: &str) -> Result<&'static [Datatype], String> {
    one_or_all(word, Datatype::ALL, Datatype::name)
}

fn reductions(word: &str) -> Result<&'static [Reduction], String> {
    one_or_all(word, Reduction::ALL, Reduction::name)
}

fn root(word: &str) -> Result<Root, &'static str> {
    match word {
        "-1" | "all" => Ok(None),
        _ => word
            .parse()
            .map(Some)
            .or(Err("give a rank, or -1 for each")),
    }
}

fn json_file(word: &str) -> Result<PathBuf, &'static str> {
    (word.ends_with(".json").then(|| word.into())).ok_or("the name must end in .json")
}
