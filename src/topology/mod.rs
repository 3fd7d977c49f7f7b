//! The inventory as parts, each with the rate that it should have, and the routes through them.
//!
//! An expectation comes from the operator, the product, the GPU's siblings and its own sensors, in
//! that order. Results only show which sensors are wrong, and which build of a product this is.

mod endpoints;
mod identity;
mod link;
mod machine;
mod memory;
mod nic_roles;
mod nics;
mod nvlink;
pub mod pcie;
mod route;
mod siblings;
pub mod unwired;

pub use link::{Basis, Deficit, Link, LinkKind};
pub use machine::{Node, Tier, Topology};
pub use nic_roles::{has_all_gpus, is_regular, is_whole_board};
pub use nics::Port;
pub use route::{Area, Part, Path, Route, Traffic, Way};
