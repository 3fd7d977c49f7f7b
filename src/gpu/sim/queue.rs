//! The calls that queue work, wait for it and open gates.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use super::error::{Outcome, ensure, hang, refusal};
use super::work::{Luck, Work};
use super::world::{Gate, Recording, Step, Stream, World};
use crate::gpu::{GATED_OPS_LIMIT, Interval, Op};

const CALL_SECONDS: f64 = 2e-6;

/// The largest deviations at `noise = 1`: of one GPU in a run, of one copy, of an opposed copy.
const BIAS: f64 = 0.002;
const SCATTER: f64 = 0.005;
const OPPOSED_SCATTER: f64 = 0.08;

impl World {
    pub fn luck(&mut self, gpu: usize) -> Luck {
        let (unit, noise) = (&mut self.units[gpu], self.hardware.spec.noise);
        let mut draw = || unit.rng.f64() - unit.rng.f64();
        Luck {
            opposed: 1.0 + noise * OPPOSED_SCATTER * draw(),
            duration: 1.0 + noise * (SCATTER * draw() + BIAS * unit.bias),
        }
    }

    pub fn stream(&mut self, gpu: usize, stream: usize) -> Outcome<&mut Stream> {
        let stream = self.units[gpu].context.streams.get_mut(stream);
        stream.ok_or_else(|| refusal("the stream is not reserved"))
    }

    fn event(&self, gpu: usize, event: usize) -> Outcome<Option<&Recording>> {
        let event = self.units[gpu]
            .context
            .events
            .get(event)
            .map(Option::as_ref);
        event.ok_or_else(|| refusal("the event is not reserved"))
    }

    pub fn time_of(&self, gpu: usize, event: usize) -> Outcome<f64> {
        let time = self.event(gpu, event)?.and_then(|it| it.get().copied());
        time.ok_or_else(|| refusal("the event has not happened"))
    }

    pub fn queue(&mut self, gpu: usize, stream: usize, op: Op) -> Outcome<()> {
        self.stream(gpu, stream)?;
        let gate = self.units[gpu].context.gate.as_mut();
        if let Some(gate) = gate.filter(|gate| !gate.expired) {
            ensure(
                !matches!(op, Op::Gate { .. }),
                "a GPU has one gate at a time",
            )?;
            ensure(
                gate.ops_behind < GATED_OPS_LIMIT,
                "too much is queued behind the gate",
            )?;
            gate.ops_behind += 1;
        }
        let step = self.step(gpu, stream, op)?;
        self.units[gpu].time += CALL_SECONDS;
        let time = self.units[gpu].time;
        if let Some(step) = step {
            self.stream(gpu, stream)?.steps.push_back((time, step));
            self.wake(gpu, time);
        }
        Ok(())
    }

    /// What the op adds to its stream: nothing, if it only repeats the work before it.
    fn step(&mut self, gpu: usize, stream: usize, op: Op) -> Outcome<Option<Step>> {
        Ok(Some(match op {
            Op::Gate { timeout } => {
                self.opening = None;
                self.units[gpu].context.gate = Some(Gate {
                    stream,
                    timeout: timeout.as_secs_f64(),
                    ops_behind: 0,
                    expired: false,
                });
                Step::Gate
            }
            Op::Record { event } => {
                self.event(gpu, event)?;
                let recording = self.units[gpu].context.events[event].get_or_insert_default();
                // An earlier recording is used again, unless a step still holds it.
                *Arc::make_mut(recording) = OnceLock::new();
                Step::Record(recording.clone())
            }
            Op::After { event } => {
                // CUDA would not wait at all, which is never what the caller means.
                let recording = self.event(gpu, event)?.cloned();
                Step::After(recording.ok_or_else(|| refusal("the event was never recorded"))?)
            }
            _ => {
                let luck = self.luck(gpu);
                if let Some(work) = self.repeatable(gpu, stream, op) {
                    work.repeat(luck);
                    return Ok(None);
                }
                Step::Work(Work::accept(&self.hardware, &self.buffers, gpu, op, luck)?)
            }
        }))
    }

    /// The stream's last work, if it and `op` can run as one flow and end when they would in turn.
    /// That takes work that has not started, and no fault that could set in halfway.
    fn repeatable(&mut self, gpu: usize, stream: usize, op: Op) -> Option<&mut Work> {
        let settled = self.hardware.next_onset(self.now).is_none();
        let context = &mut self.units[gpu].context;
        let held = context.is_gated() && context.streams[stream].steps.len() > 1;
        match context.streams[stream].steps.back_mut()? {
            (_, Step::Work(work)) if settled && held && work.is_repeated_by(op) => Some(work),
            _ => None,
        }
    }

    /// Runs the engines until `reached` gives a time, which must lie within the caller's timeout.
    fn wait_for(
        &mut self,
        gpu: usize,
        timeout: Duration,
        reached: impl Fn(&Self) -> Option<f64>,
    ) -> Outcome<()> {
        let deadline = self.units[gpu].time + timeout.as_secs_f64();
        self.run(deadline, |world| reached(world).is_some());
        let time = reached(self).filter(|&time| time <= deadline);
        let unit = &mut self.units[gpu];
        unit.time = unit.time.max(time.unwrap_or(deadline));
        time.map(drop).ok_or_else(|| hang(timeout))
    }

    pub fn wait(&mut self, gpu: usize, timeout: Duration) -> Outcome<()> {
        self.wait_for(gpu, timeout, |world| {
            let context = &world.units[gpu].context;
            context.is_idle().then(|| context.free_at())
        })
    }

    /// When the gate began to hold its stream. For an expired gate, any time in the past.
    fn gate_arrival(&self, gpu: usize) -> Option<f64> {
        let context = &self.units[gpu].context;
        let gate = context.gate.as_ref()?;
        let stream = &context.streams[gate.stream];
        match stream.steps.front() {
            _ if gate.expired => Some(0.0),
            Some((_, Step::Gate)) => stream.due(),
            _ => None,
        }
    }

    pub fn await_gate(&mut self, gpu: usize, timeout: Duration) -> Outcome<()> {
        ensure(self.units[gpu].context.gate.is_some(), "no gate is queued")?;
        self.wait_for(gpu, timeout, |world| world.gate_arrival(gpu))
    }

    pub fn open_gate(&mut self, gpu: usize, timeout: Duration) -> Outcome<Option<Interval>> {
        self.await_gate(gpu, timeout)?;
        let arrival = self.gate_arrival(gpu).unwrap_or_default();
        let own_time = self.units[gpu].time;
        let opening = self.opening.unwrap_or_else(|| self.clock().max(own_time));
        self.opening = Some(opening);
        let unit = &mut self.units[gpu];
        let Some(gate) = unit.context.gate.take().filter(|gate| !gate.expired) else {
            return Ok(None);
        };
        let in_time = unit.time <= arrival + gate.timeout;
        let earliest = opening.max(unit.time);
        unit.time = earliest + CALL_SECONDS;
        let latest = unit.time;
        let stream = &mut unit.context.streams[gate.stream];
        stream.steps.pop_front();
        stream.free_at = earliest.midpoint(latest);
        self.wake(gpu, earliest);
        Ok(in_time.then_some(Interval { earliest, latest }))
    }
}
