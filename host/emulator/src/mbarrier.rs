//! The GPU's `mbarrier` as an mbarrier of stored bytes, kept where a GPU keeps it: in shared
//! memory.

use crate::fault::{FaultKind, Violation};

/// The state of one mbarrier.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Mbarrier {
    /// Expected and not yet stored. Stores may come first, and make it negative.
    owed_bytes: i32,
    is_expected: bool,
    pub is_odd: bool,
}

impl Mbarrier {
    pub const BYTES: usize = 8;

    /// Tells an open mbarrier from any other bytes.
    const MARK: [u8; 2] = *b"mb";

    pub fn from_bytes(bytes: [u8; Self::BYTES]) -> Result<Self, Violation> {
        let [a, b, c, d, is_expected, is_odd, mark @ ..] = bytes;
        if mark != Self::MARK {
            return Err(Violation(FaultKind::UseAfterFree, "the mbarrier is not open".into()));
        }
        let owed_bytes = i32::from_le_bytes([a, b, c, d]);
        Ok(Self { owed_bytes, is_expected: is_expected != 0, is_odd: is_odd != 0 })
    }

    pub fn to_bytes(self) -> [u8; Self::BYTES] {
        let ([a, b, c, d], [m, n]) = (self.owed_bytes.to_le_bytes(), Self::MARK);
        [a, b, c, d, self.is_expected.into(), self.is_odd.into(), m, n]
    }

    /// Counts bytes that are expected or, if negative, that have come.
    pub fn count(self, bytes: i32) -> Result<Self, Violation> {
        let (owed_bytes, expects) = (self.owed_bytes + bytes, bytes >= 0);
        let is_expected = self.is_expected || expects;
        let why = if expects && self.is_expected {
            "an mbarrier's phase is expected twice"
        } else if is_expected && owed_bytes < 0 {
            "more was stored than an mbarrier's phase expects"
        } else if is_expected && owed_bytes == 0 {
            return Ok(Self { is_odd: !self.is_odd, ..Self::default() });
        } else {
            return Ok(Self { owed_bytes, is_expected, ..self });
        };
        Err(Violation(FaultKind::Divergence, why.into()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::POISON;

    /// Whether the phase is odd after each step, or the complaint.
    fn phases(steps: &[i32]) -> Result<Vec<bool>, String> {
        let mut stored = Mbarrier::default().to_bytes();
        let step = |&bytes| {
            let mbarrier = Mbarrier::from_bytes(stored)?.count(bytes)?;
            stored = mbarrier.to_bytes();
            Ok(mbarrier.is_odd)
        };
        steps.iter().map(step).collect::<Result<_, _>>().map_err(|Violation(_, why)| why)
    }

    #[test]
    fn a_phase_ends_once_it_is_expected_and_complete() {
        assert_eq!(phases(&[8, -4, -4]).unwrap(), [false, false, true]);
        assert_eq!(phases(&[-4, -4, 8, -4, 4]).unwrap(), [false, false, true, true, false]);
    }

    #[test]
    fn wrong_uses_are_named() {
        assert!(phases(&[8, 8]).unwrap_err().contains("twice"));
        assert!(phases(&[-4, -4, 4]).unwrap_err().contains("more was stored"));
        assert!(Mbarrier::from_bytes([POISON; Mbarrier::BYTES]).is_err());
    }
}
