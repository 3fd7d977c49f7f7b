//! `linkgauge collective`, which a link such as `all_reduce_perf` also starts.

mod args;
mod plan;
mod traffic;
mod variables;

pub(super) use args::{Args, NcclArgs};

use std::path::{Path, PathBuf};

use super::args::{Method, Target};
use super::connect::{Claim, Request};
use super::output::replace;
use super::{Context, Error};
use crate::measure::collective::Groups;
use crate::render::{Format, nccl};
use crate::report::{
    CollectiveTotals, Command, Inventory, Report, Verdict, collective_tables, words,
};
use crate::session::collective::Plan;
use variables::{Split, variable};

/// The arguments that a link such as `all_reduce_perf` stands for.
pub(super) fn implied_by_link(name: &str) -> Vec<&str> {
    match name.trim_suffix("_mpi").strip_suffix("_perf") {
        Some(collective) => vec!["collective", collective, "--as-nccl-tests"],
        None => Vec::new(),
    }
}

pub(super) fn run(mut args: Args, context: &mut Context) -> Result<u8, Error> {
    let notes = args.drop_conflicts();
    let (mut plan, split) = (args.plan()?, Split::from_environment()?);
    let claim = Claim {
        gpus_per_rank: plan.flags.threads * plan.flags.gpus_per_thread,
        first_device: variable("NCCL_TESTS_DEVICE", "a GPU's number", |word| {
            word.parse::<u16>().ok().map(usize::from)
        })?,
    };
    let output = args.output.open()?;
    plan.setup.log_to_stderr = output.format != Format::Text;
    let json_file = args.output_file.as_deref().map(unused_name);

    let target = Target {
        simulate: args.simulate,
        ..Target::default()
    };
    let method = Method {
        skip_verification: plan.flags.checks == 0,
        ..Method::default()
    };
    let request = Request {
        claim: Some(claim),
        ..Request::new(Command::Collective, &target, &method, &args.judging)
    };
    let report = context.measure(request, |session, console| {
        let groups = groups(&session.report.inventory, split, &plan)?;
        if let Some(matrix) = &plan.traffic.matrix {
            traffic::check(
                matrix,
                groups.values().next().map_or(0, Vec::len),
                &plan.flags,
            )?;
        }
        session.report.notes.extend(notes);
        let mut print = |text: &str| {
            if output.format == Format::Text {
                console.print_by_lines(text);
            }
        };
        if let Some(path) = &json_file {
            print(&format!("# Writing JSON output to {}\n", path.display()));
        }
        session.run_collectives(plan, groups, print)
    })?;

    if let Some(path) = json_file {
        let arguments = std::env::args_os().map(|it| it.to_string_lossy().into_owned());
        let saved = replace(&path, &nccl::json(&report, arguments.collect()));
        context.console.note_loss(saved);
    }
    output.end_stream(&report, &nccl::closing(&report), &mut context.console);
    Ok(exit_code(&report, args.as_nccl_tests))
}

fn groups(inventory: &Inventory, split: Option<Split>, plan: &Plan) -> Result<Groups, Error> {
    let group = |rank: Option<usize>| split.zip(rank).map_or(0, |(split, rank)| split.group(rank));
    let gpus = inventory.gpus.iter().enumerate();
    let groups = words::group(gpus.map(|(index, gpu)| (group(gpu.rank), index)));
    let ranks = groups.values().map(Vec::len).max().unwrap_or(0);
    let has_root = plan.collectives.iter().any(|it| it.has_root());
    Err(Error::Usage(match plan.root {
        _ if groups.values().any(|gpus| gpus.len() != ranks) => {
            "NCCL_TESTS_SPLIT makes groups of different sizes, whose times cannot be combined"
                .into()
        }
        _ if ranks == 1 && groups.len() > 1 => format!(
            "NCCL_TESTS_SPLIT or its mask leaves each of the {} ranks alone in its communicator, so no data would cross a link",
            groups.len()
        ),
        Some(root) if has_root && root >= ranks => {
            format!(
                "-r {root}: the communicator has {}",
                words::count(ranks, "rank")
            )
        }
        _ => return Ok(groups),
    }))
}

fn exit_code(report: &Report, as_nccl_tests: bool) -> u8 {
    let misses_minimum = collective_tables(&report.tests).any(CollectiveTotals::miss_minimum);
    match report.verdict {
        _ if misses_minimum => Verdict::Degraded,
        Verdict::Degraded | Verdict::Inconclusive
            if as_nccl_tests && !report.interrupted && !nccl::has_failed(report) =>
        {
            Verdict::Healthy
        }
        verdict => verdict,
    }
    .exit_code()
}

/// nccl-tests keeps an earlier file, and puts a number after the new one's name.
fn unused_name(path: &Path) -> PathBuf {
    let numbered = (0_u32..).map(|number| path.with_added_extension(number.to_string()));
    let mut names = [path.to_owned()].into_iter().chain(numbered);
    names.find(|name| !name.exists()).unwrap_or_default()
}
