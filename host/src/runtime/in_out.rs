//! An input and its output, which may be the same.

use bytemuck::Pod;

use crate::{Buffer, View, ViewMut};

/// A tensor that an operation reads and then replaces.
///
/// It converts from `&mut buffer` or a [`ViewMut`], to work in place, and from a pair
/// `(input, output)`.
#[derive(Debug)]
pub struct InOut<'a, T> {
    input: View<'a, T>,
    output: ViewMut<'a, T>,
}

impl<'a, T> InOut<'a, T> {
    pub(crate) fn views(self) -> (View<'a, T>, View<'a, T>) {
        (self.input, self.output.0)
    }
}

impl<'a, T: Pod> From<ViewMut<'a, T>> for InOut<'a, T> {
    fn from(output: ViewMut<'a, T>) -> Self {
        Self { input: output.0, output }
    }
}

impl<'a, T: Pod> From<&'a mut ViewMut<'_, T>> for InOut<'a, T> {
    fn from(view: &'a mut ViewMut<'_, T>) -> Self {
        ViewMut::from(view).into()
    }
}

impl<'a, T: Pod> From<&'a mut Buffer<T>> for InOut<'a, T> {
    fn from(buffer: &'a mut Buffer<T>) -> Self {
        ViewMut::from(buffer).into()
    }
}

impl<'a, T: Pod, I: Into<View<'a, T>>, O: Into<ViewMut<'a, T>>> From<(I, O)> for InOut<'a, T> {
    fn from((input, output): (I, O)) -> Self {
        Self { input: input.into(), output: output.into() }
    }
}
