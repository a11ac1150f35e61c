//! Byte counts as people write and read them.

use std::fmt;

/// Shows a byte count in binary units.
pub struct Bytes(pub u64);

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = self.0.max(1).ilog(1024);
        let unit = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power as usize];
        let value = self.0 as f64 / 1024f64.powi(power as i32);
        f.pad(&format!("{value:.*} {unit}", if power == 0 { 0 } else { 2 }))
    }
}

/// Reads `4096`, `512MiB` or `1.5 GB`. `K`, `M`, `G` and `T` alone are binary units.
pub fn parse_size(text: &str) -> Result<usize, String> {
    let bad = |why: &str| format!("{text:?} is not a size: {why}");
    let lower = text.trim().to_ascii_lowercase();
    let (number, unit) = lower.split_at(lower.find(char::is_alphabetic).unwrap_or(lower.len()));
    let number = number.trim_end();
    let scale = |(power, prefix): (u32, &str)| match unit.strip_prefix(prefix)? {
        "b" => Some(1000u64.pow(power)),
        "" | "ib" => Some(1024u64.pow(power)),
        _ => None,
    };
    let scale = (0..).zip(["", "k", "m", "g", "t"]).find_map(scale);
    let scale = scale.ok_or_else(|| bad("use bytes or a unit, as in 512MiB or 8GB"))?;
    let bytes = match (number.parse::<u64>(), number.parse::<f64>()) {
        (Ok(whole), _) => u128::from(whole) * u128::from(scale),
        (_, Ok(part)) if part >= 0.0 => (part * scale as f64) as u128,
        _ => return Err(bad("it must start with a number that is not negative")),
    };
    usize::try_from(bytes).map_err(|_| bad("it is too large"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_with_their_units() {
        let cases = [
            ("0", 0),
            ("4096", 4096),
            ("12B", 12),
            ("512MiB", 512 << 20),
            (" 1.5 gib ", 3 << 29),
            ("8GB", 8_000_000_000),
            ("2G", 2 << 30),
            ("18446744073709551615", usize::MAX),
        ];
        for (text, bytes) in cases {
            assert_eq!(parse_size(text).unwrap(), bytes, "{text}");
        }
    }

    #[test]
    fn a_bad_size_is_named() {
        for text in ["", "MiB", "-1", "1,5GiB", "3 apples", "nan", "1e3", "99999999999TiB", "1é"] {
            assert!(parse_size(text).unwrap_err().contains(text), "{text}");
        }
    }

    #[test]
    fn sizes_are_shown_in_binary_units() {
        let shown = [0, 1023, 1536, 3 << 30, u64::MAX].map(|bytes| Bytes(bytes).to_string());
        assert_eq!(shown, ["0 B", "1023 B", "1.50 KiB", "3.00 GiB", "16.00 EiB"]);
    }
}
