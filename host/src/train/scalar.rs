//! A number that the host gives, or that lies on the device.

use rankfold_kernels::Global;
use rankfold_kernels::local::train;

use super::call::Call;
use crate::{Buffer, Error, Result, View};

/// A factor or a learning rate, which the host gives or which lies on the device.
///
/// It converts from an `f32`, and from a buffer or view of one `f32`, which is read when the
/// operation runs. Only the latter can change between the replays of a graph. A learning rate can also
/// be a buffer with one for each [group](super::ParameterGroup).
#[derive(Clone, Copy, Debug)]
pub struct Scalar<'a>(Source<'a>);

#[derive(Clone, Copy, Debug)]
enum Source<'a> {
    Host(f32),
    Device(View<'a, f32>),
}

impl<'a> Scalar<'a> {
    pub(super) fn add_to(self, call: &mut Call<'a>, name: &'static str) -> Result<train::Scalar> {
        Ok(match self.0 {
            Source::Host(value) => train::Scalar { address: Global::new(0), value },
            Source::Device(view) => {
                train::Scalar { address: call.input(name, view, 1)?, value: 0.0 }
            }
        })
    }

    /// Also says whether it has a rate for each of that many groups, and not one for all.
    pub(super) fn add_as_rate(
        self,
        call: &mut Call<'a>,
        groups: usize,
    ) -> Result<(train::Scalar, bool)> {
        const NAME: &str = "learning_rate";
        match self.0 {
            Source::Host(rate) => check_finite_from_zero(NAME, rate.into())?,
            Source::Device(rates) if rates.len() != 1 => {
                return Ok((
                    train::Scalar { address: call.input(NAME, rates, groups)?, value: 0.0 },
                    true,
                ));
            }
            Source::Device(_) => {}
        }
        Ok((self.add_to(call, NAME)?, false))
    }
}

impl From<f32> for Scalar<'_> {
    fn from(value: f32) -> Self {
        Self(Source::Host(value))
    }
}

impl<'a> From<View<'a, f32>> for Scalar<'a> {
    fn from(view: View<'a, f32>) -> Self {
        Self(Source::Device(view))
    }
}

impl<'a> From<&'a Buffer<f32>> for Scalar<'a> {
    fn from(buffer: &'a Buffer<f32>) -> Self {
        View::from(buffer).into()
    }
}

/// Allows infinity.
pub(super) fn check_from_zero(argument: &'static str, value: f32) -> Result<()> {
    if value >= 0.0 { Ok(()) } else { Err(Error::invalid(argument, value, "0 or more")) }
}

pub(super) fn check_finite_from_zero(argument: &'static str, value: f64) -> Result<()> {
    if (0.0..=f64::from(f32::MAX)).contains(&value) {
        return Ok(());
    }
    Err(Error::invalid(argument, value as f32, "finite, and 0 or more"))
}
