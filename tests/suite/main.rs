//! End-to-end tests, in one binary so that they link once.

// Helpers of tests may panic as freely as the tests themselves.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic)]

mod support;

mod busy_host;
mod collectives;
mod compare;
mod docs;
mod doctor;
mod dropin;
mod endurance;
mod explain;
mod faults;
mod formats;
mod gpu;
mod install;
mod mpi;
mod recipes;
mod run;
mod schedule;
mod usage;
mod verdicts;
mod wiring;
