//! The kinds of value in a machine file, each with its bounds.

use serde::Deserialize;

use crate::catalog::Engine;

/// A whole number within bounds.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "i64")]
pub struct Within<const LOW: u32, const HIGH: u32>(pub u32);

impl<const HIGH: u32> Default for Within<0, HIGH> {
    fn default() -> Self {
        Self(0)
    }
}

impl<const LOW: u32, const HIGH: u32> TryFrom<i64> for Within<LOW, HIGH> {
    type Error = String;

    fn try_from(value: i64) -> Result<Self, String> {
        let valid = u32::try_from(value).ok();
        (valid.filter(|value| (LOW..=HIGH).contains(value)).map(Self))
            .ok_or_else(|| format!("{value} is not between {LOW} and {HIGH}"))
    }
}

pub type Generation = Within<1, 6>;
pub type Lanes = Within<1, 16>;
pub type Links = Within<0, 64>;
pub type Count = Within<1, 1_000_000>;

/// A number from 0.001 up to a bound, so that every duration is finite.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "f64")]
pub struct UpTo<const HIGH: u32>(pub f64);

impl<const HIGH: u32> TryFrom<f64> for UpTo<HIGH> {
    type Error = String;

    fn try_from(value: f64) -> Result<Self, String> {
        let valid = (0.001..=f64::from(HIGH)).contains(&value);
        (valid.then_some(Self(value)))
            .ok_or_else(|| format!("{value} is not between 0.001 and {HIGH}"))
    }
}

pub type Share = UpTo<1>;
pub type Amount = UpTo<1_000_000>;

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(remote = "Engine", rename_all = "lowercase")]
enum EngineName {
    Ce,
    Sm,
    Tma,
}

/// An engine as files spell it.
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct OnlyEngine(#[serde(with = "EngineName")] Engine);

impl OnlyEngine {
    pub fn admits(only: Option<Self>, engine: Engine) -> bool {
        only.is_none_or(|only| only.0 == engine)
    }
}

/// One end of a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "toml::Value")]
pub enum End {
    Host,
    Gpu(usize),
}

impl TryFrom<toml::Value> for End {
    type Error = String;

    fn try_from(value: toml::Value) -> Result<Self, String> {
        match value.as_integer().map(usize::try_from) {
            Some(Ok(gpu)) => Ok(Self::Gpu(gpu)),
            _ if value.as_str() == Some("host") => Ok(Self::Host),
            _ => Err(format!("{value} is not \"host\" or a GPU's number")),
        }
    }
}

pub fn require(condition: bool, otherwise: &str) -> Result<(), String> {
    condition.ok_or_else(|| otherwise.to_owned())
}
