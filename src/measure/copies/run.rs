//! The sampling of one load: what its lanes do in the next round, and what their times show.

use crate::gpu::{FillPattern, GATED_OPS_LIMIT};
use crate::measure::estimate::{RateEstimate, Role};
use crate::measure::lanes::{Lane, lanes};
use crate::measure::round::{Leg, Timeline};
use crate::measure::sampler::{self, Sampler};
use crate::measure::schedule::{Demand, Program, Slack, schedule};
use crate::measure::trial::Trial;
use crate::plan::{Action, Flow, Window};
use crate::report::{Cell, FlowRate, Position, Settings};

/// The shortest sample, in seconds. Timer steps and the gaps around events vanish in it.
const SHORTEST_SAMPLE: f64 = 0.003;

pub(super) struct CopyRun<'a> {
    settings: &'a Settings,
    window: Window,
    /// Takes one lap in a round, so that other loads run between its samples.
    pub in_turns: bool,
    /// May get more samples on a busy host.
    pub may_prolong: bool,
    pub lanes: Vec<Lane>,
    /// One for each lane, or in a shared window one for all.
    estimates: Vec<RateEstimate>,
    slack: Slack,
    pub fruitless_rounds: u32,
    /// No further round can run.
    pub is_cut_short: bool,
    is_prolonged: bool,
}

fn opposes(one: &Flow, other: &Flow) -> bool {
    one.source == other.destination && one.destination == other.source
}

impl<'a> CopyRun<'a> {
    pub fn new(trial: &Trial, patterns: &[FillPattern], settings: &'a Settings) -> Self {
        let flows = &trial.load.flows;
        let lanes = lanes(trial, patterns);
        let role = |lane: &Lane| match flows.get(lane.flows.start) {
            Some(flow) if flow.cell.is_some() => Role::Reported,
            Some(flow)
                if flows
                    .iter()
                    .any(|other| other.cell.is_some() && opposes(flow, other)) =>
            {
                Role::Opposing
            }
            _ => Role::Background,
        };
        let is_opposed = trial.load.action == Action::SplitCopy
            || lanes.iter().any(|lane| role(lane) == Role::Opposing);
        let sampler = match is_opposed {
            true => Sampler::for_opposed_rates(settings),
            false => Sampler::for_rates(settings),
        };
        let estimate = |role, bytes| RateEstimate::new(role, bytes, sampler.clone());
        let estimates = match trial.load.window {
            Window::Covered => lanes
                .iter()
                .map(|lane| estimate(role(lane), lane.bytes))
                .collect(),
            Window::Shared => vec![estimate(
                Role::Reported,
                lanes.iter().map(|lane| lane.bytes).sum(),
            )],
        };
        Self {
            settings,
            window: trial.load.window,
            in_turns: false,
            may_prolong: false,
            lanes,
            estimates,
            slack: Slack {
                skew: 0.0,
                margin: 0.1,
            },
            fruitless_rounds: 0,
            is_cut_short: false,
            is_prolonged: false,
        }
    }

    pub fn is_done(&self) -> bool {
        let has_enough =
            |it: &RateEstimate| it.wanted() == 0 || (self.is_cut_short && it.has_result());
        self.estimates.iter().all(has_enough)
    }

    /// A prolonged load had enough samples before, so an interruption does not take its result.
    pub fn has_result(&self) -> bool {
        self.is_done() || self.is_prolonged
    }

    /// The sampler of a one-way copy that could take more samples.
    pub fn open_ended_sampler(&self) -> Option<&Sampler> {
        let sampler = &self.estimates.first()?.sampler;
        (self.may_prolong && !self.is_cut_short && sampler.is_open_ended()).then_some(sampler)
    }

    /// Asks for one more sample, if this load can take it.
    pub fn prolong(&mut self) {
        if self.open_ended_sampler().is_some() {
            self.is_prolonged = true;
            self.estimates[0].sampler.ask_for_one_more();
        }
    }

    fn shortest_sample(&self) -> f64 {
        /// A late starter lengthens a shared window, so the window must dwarf the skew.
        const SKEWS_PER_WINDOW: f64 = 100.0;
        match self.window {
            Window::Covered => SHORTEST_SAMPLE,
            Window::Shared => {
                (self.slack.skew * SKEWS_PER_WINDOW).clamp(SHORTEST_SAMPLE, 10.0 * SHORTEST_SAMPLE)
            }
        }
    }

    pub fn legs(&self) -> Vec<Leg<'_>> {
        let loop_count = self.settings.loop_count;
        let demand = |estimate: &RateEstimate| {
            let mut demand = estimate.demand(self.shortest_sample(), loop_count)?;
            if self.in_turns {
                demand.laps = demand.laps.min(1);
            }
            Some(demand)
        };
        let demands: Option<Vec<Demand>> = self.estimates.iter().map(demand).collect();
        let lanes_per_gpu = self
            .lanes
            .iter()
            .map(|lane| lane.stream + 1)
            .max()
            .unwrap_or(1);
        let op_budget = (GATED_OPS_LIMIT - 2) / lanes_per_gpu;
        let programs = match demands {
            Some(demands) => schedule(&demands, self.slack, op_budget),
            None => {
                let laps = if self.in_turns || loop_count.is_some_and(|count| count > 1) {
                    1
                } else {
                    3
                };
                let contended = self.estimates.len() > 1;
                let pilot =
                    |it: &RateEstimate| Program::pilot(laps, contended, it.role == Role::Opposing);
                self.estimates.iter().map(pilot).collect()
            }
        };
        let paces = programs.iter().zip(&self.estimates).cycle();
        let leg = |(lane, (&program, estimate)): (_, (&Program, &RateEstimate))| {
            let program = match self.window {
                Window::Covered => program,
                Window::Shared => Program {
                    lead: 0.0,
                    laps: 1,
                    ..program
                },
            };
            let expected_seconds = estimate
                .seconds_per_copy
                .map(|each| each * program.copies());
            Leg {
                lane,
                program,
                expected_seconds,
            }
        };
        self.lanes.iter().zip(paces).map(leg).collect()
    }

    /// Takes in a round's times. True if they brought the end nearer.
    pub fn learn(&mut self, timelines: &[Timeline], programs: &[Program]) -> bool {
        let (shortest, loop_count) = (self.shortest_sample(), self.settings.loop_count);
        let one_gpu = timelines.array_windows().all(|[a, b]| a.gpu == b.gpu);
        let (mut first_start, mut last_start, mut last_end) =
            (f64::INFINITY, f64::NEG_INFINITY, f64::NEG_INFINITY);
        for line in timelines {
            let (earliest, latest) = if one_gpu {
                (0.0, 0.0)
            } else {
                (line.origin.earliest, line.origin.latest)
            };
            first_start = first_start.min(earliest + line.began);
            last_start = last_start.max(latest + line.began);
            last_end = last_end.max(latest + line.ended);
        }
        self.slack.skew = self.slack.skew.max(last_start - first_start);

        let mut gained = false;
        let mut missed = false;
        for ((estimate, line), program) in self.estimates.iter_mut().zip(timelines).zip(programs) {
            let duration = |(start, end): (f64, f64)| end - start;
            let covered = |&lap: &(f64, f64)| {
                lap.1 > lap.0 && timelines.iter().all(|other| other.covers(line, lap))
            };
            let valid: Vec<f64> = match self.window {
                Window::Covered => line.laps().filter(covered).map(duration).collect(),
                Window::Shared => vec![last_end - first_start],
            };
            let pilot = estimate.seconds_per_copy.is_none();
            missed |= !pilot && estimate.wanted() > 0 && valid.len() < program.laps;
            gained |=
                estimate.add_laps(&valid, program.copies_per_lap, shortest, loop_count) || pilot;
            let all: Vec<f64> = line.laps().map(duration).collect();
            let laps = if valid.is_empty() { &all } else { &valid };
            if program.is_mostly_untimed() && self.window == Window::Covered {
                estimate.estimate(&[line.ended - line.began], program.copies());
            } else {
                estimate.estimate(laps, program.copies_per_lap as f64);
            }
        }
        if missed && self.window == Window::Covered {
            self.slack = self.slack.widened();
        }
        gained
    }

    pub fn cell(&self, position: Position, flows: &[Flow]) -> Option<Cell> {
        if self.window == Window::Shared {
            return sampler::cell(position, &[&self.estimates.first()?.sampler], self.settings);
        }
        let sampled: Vec<(&Flow, &Sampler)> = (self.lanes.iter().zip(&self.estimates))
            .flat_map(|(lane, estimate)| {
                flows
                    .get(lane.flows.clone())
                    .into_iter()
                    .flatten()
                    .map(|flow| (flow, &estimate.sampler))
            })
            .collect();
        let (own, mut others): (Vec<_>, Vec<_>) = sampled
            .into_iter()
            .partition(|(flow, _)| flow.cell == Some(position));
        others.retain(|(flow, _)| {
            flow.cell.is_none() && own.iter().any(|(reported, _)| opposes(flow, reported))
        });
        let rate = |&(flow, sampler): &(&Flow, &Sampler)| {
            Some(FlowRate {
                source: flow.source,
                destination: flow.destination,
                value: sampler::summary(&sampler.values(), self.settings)?,
                reported: flow.cell.is_some(),
            })
        };
        let rates: Vec<FlowRate> = own.iter().chain(&others).filter_map(rate).collect();
        let samplers: Vec<&Sampler> = own.iter().map(|&(_, sampler)| sampler).collect();
        Some(Cell {
            flows: if rates.len() > 1 { rates } else { Vec::new() },
            ..sampler::cell(position, &samplers, self.settings)?
        })
    }
}
