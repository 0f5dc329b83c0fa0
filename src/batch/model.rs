//! The models that a batch's requests are for.

use super::item::Item;
use crate::error::{Error, Result};
use crate::openai;

/// A model, as far as it can be told from others before it is loaded.
#[derive(Clone, Debug)]
pub(crate) struct BatchModel {
    pub name: String,
    /// Where its weights come from.
    pub source: String,
    /// The model whose replicas answer for it: itself, or the one that it is an adapter of.
    pub base: String,
    /// Itself with each of its adapters, which clients ask for as they do for other models.
    pub adapters: Vec<BatchModel>,
}

impl BatchModel {
    /// Itself, and then each of those.
    pub fn with_adapters(mut self) -> impl Iterator<Item = Self> {
        let adapters = std::mem::take(&mut self.adapters);
        std::iter::once(self).chain(adapters)
    }
}

/// The model that a line is for.
pub(crate) fn model_of<'a>(served: &'a [BatchModel], item: &Item) -> Result<&'a BatchModel> {
    let name = item.model();
    let hint = match name {
        Some(_) => "correct the name, or serve a model under it, as ALIAS=MODEL",
        None => "give --model NAME, or a `model` in each request",
    };
    openai::find_model(served, |model| &model.name, name.as_deref())
        .map_err(|error| Error::new(error.message()).with_hint(hint))
}
