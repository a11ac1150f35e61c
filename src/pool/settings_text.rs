//! A pool's settings as text, in the form of the environment variable `CUSLAB`.

use std::str::FromStr;

use super::builder::{Backing, Builder};
use crate::error::{Error, Result};
use crate::placement::Strategy;
use crate::size::parse_size;

fn choose<T: Copy>(value: &str, choices: &[(&str, T)]) -> Result<T> {
    let chosen = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(value));
    chosen.map(|&(_, choice)| choice).ok_or_else(|| {
        let names: Vec<&str> = choices.iter().map(|&(name, _)| name).collect();
        Error::InvalidArgument(format!("{value:?} is not one of {}", names.join(", ")))
    })
}

/// Reads `key=value` pairs separated by commas, as the `CUSLAB` variable has them. The keys are the
/// methods' names with hyphens, and a switch is `on` or `off`.
///
/// # Errors
/// An unknown key or a bad value is an [`Error::InvalidArgument`] that names it. So are settings that
/// contradict each other, such as a reserve above the limit.
impl FromStr for Builder {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::default().with_text(text)
    }
}

impl Builder {
    fn set(self, key: &str, value: &str) -> Result<Self> {
        let flag = || {
            choose(
                value,
                &[
                    ("on", true),
                    ("off", false),
                    ("true", true),
                    ("false", false),
                    ("1", true),
                    ("0", false),
                ],
            )
        };
        let size = || parse_size(value).map_err(Error::InvalidArgument);
        let not_a_share =
            |_| Error::InvalidArgument(format!("{value:?} is not a share such as 0.05"));
        let backings =
            [("auto", Backing::Auto), ("mapped", Backing::Mapped), ("slabs", Backing::Slabs)];
        Ok(match key {
            "strategy" => self.strategy(value.parse()?),
            "backing" => self.backing(choose(value, &backings)?),
            "large-pages" => self.large_pages(flag()?),
            "reserve" => self.reserve(size()?),
            "limit" => self.limit(size()?),
            "overflow" => self.overflow(size()?),
            "slack" => self.slack(value.parse().map_err(not_a_share)?),
            "alignment" => self.alignment(size()?),
            "fence-every-free" => self.fence_every_free(flag()?),
            "exportable" => self.exportable(flag()?),
            "record" if value.is_empty() => {
                return Err(Error::InvalidArgument("a path is needed".into()));
            }
            "record" => self.record(value),
            "track" => self.track(flag()?),
            "guards" => self.guards(flag()?),
            "pass-through" => self.pass_through(flag()?),
            _ => {
                let keys = "strategy, backing, large-pages, reserve, limit, overflow, slack, alignment, \
                            fence-every-free, exportable, record, track, guards and pass-through";
                return Err(Error::InvalidArgument(format!("unknown key; the keys are {keys}")));
            }
        })
    }

    /// The settings in `text` take the place of the present ones.
    pub(crate) fn with_text(self, text: &str) -> Result<Self> {
        let mut pairs = text.split(',').map(str::trim).filter(|pair| !pair.is_empty());
        let builder = pairs.try_fold(self, |builder, pair| {
            let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
            let set = builder.set(&key.trim().to_ascii_lowercase().replace('_', "-"), value.trim());
            set.map_err(|error| Error::InvalidArgument(format!("setting {pair:?}: {error}")))
        })?;
        builder.validate().map(|()| builder)
    }
}

/// Reads `first-fit`, `buddy` or `caching`.
impl FromStr for Strategy {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        choose(text, &Self::ALL.map(|strategy| (strategy.name(), strategy)))
    }
}
