//! Parameters with a learning rate or a decay of their own.

use rankfold_kernels::local::train::optimize::settings_row;

use super::scalar::check_finite_from_zero;
use crate::{Error, Result};

/// Some of an optimizer's tensors, with settings of their own. All groups step in the same launch.
///
/// A step's learning rate holds for all groups, each of which multiplies it by its
/// [factor](Self::rate_factor). For separate schedules, give the step a buffer of rates: that of the
/// tensors in no group, and then each group's in the order in which they were added.
///
/// ```
/// use rankfold::train::{AdamW, ParameterGroup};
///
/// let (embedding, biases) = (ParameterGroup::new([0]), ParameterGroup::new([2, 4]));
/// let settings = AdamW::builder().group(embedding.rate_factor(0.1)).group(biases.weight_decay(0.0));
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct ParameterGroup {
    tensors: Vec<usize>,
    rate_factor: f32,
    decay: Option<f64>,
}

impl ParameterGroup {
    /// The tensors with these numbers in the plan, none of which is in another group.
    pub fn new(tensors: impl IntoIterator<Item = usize>) -> Self {
        Self { tensors: tensors.into_iter().collect(), rate_factor: 1.0, decay: None }
    }

    /// Finite, and 0 or more. By default 1.
    pub fn rate_factor(self, rate_factor: f32) -> Self {
        Self { rate_factor, ..self }
    }

    /// Finite, and 0 or more. By default the optimizer's.
    pub fn weight_decay(self, decay: f64) -> Self {
        Self { decay: Some(decay), ..self }
    }
}

/// A row for each of that many `tensors`. Those in no group have `decay`.
pub(super) fn settings_rows(
    groups: &[ParameterGroup],
    decay: f64,
    tensors: usize,
) -> Result<Vec<[u32; 4]>> {
    check_finite_from_zero("weight_decay", decay)?;
    let mut rows = vec![None; tensors];
    for (number, group) in (1..).zip(groups) {
        let decay = group.decay.unwrap_or(decay);
        check_finite_from_zero("weight_decay", decay)?;
        check_finite_from_zero("rate_factor", group.rate_factor.into())?;
        for &tensor in &group.tensors {
            let refusal = |expected| Error::invalid("a group's tensor", tensor, expected);
            let row = rows.get_mut(tensor).ok_or_else(|| refusal(format!("below {tensors}")))?;
            if row.replace(settings_row(decay, group.rate_factor, number)).is_some() {
                return Err(refusal("named only once".into()));
            }
        }
    }
    Ok(rows.into_iter().map(|row| row.unwrap_or(settings_row(decay, 1.0, 0))).collect())
}
