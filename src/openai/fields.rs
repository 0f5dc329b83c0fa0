//! A request's top level, read without touching what lies below it.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_json::value::RawValue;

/// A JSON object whose values stay the very bytes that the client sent, unless they are set. None is copied.
#[derive(Clone, Debug, Default)]
pub(crate) struct Fields {
    values: BTreeMap<String, Bytes>,
    is_changed: bool,
}

impl Fields {
    pub fn parse(json: &Bytes) -> serde_json::Result<Self> {
        let values: BTreeMap<String, &RawValue> = serde_json::from_slice(json)?;
        Ok(Self {
            values: values
                .into_iter()
                .map(|(name, value)| (name, json.slice_ref(value.get().as_bytes())))
                .collect(),
            is_changed: false,
        })
    }

    /// Whether anything has been set or removed since they were parsed.
    pub fn is_changed(&self) -> bool {
        self.is_changed
    }

    /// Null if the field is absent.
    pub fn value(&self, name: &str) -> Value {
        self.get(name).unwrap_or_default()
    }

    /// Removes a field and returns it, unless it is absent or null.
    pub fn take(&mut self, name: &str) -> Option<Value> {
        let value = self.value(name);
        self.remove(name);
        (!value.is_null()).then_some(value)
    }

    pub fn rename(&mut self, from: &str, to: &str) {
        if let Some(value) = self.take(from) {
            self.set(to, &value);
        }
    }

    /// `None` if the field is absent or of another type.
    pub fn get<T: DeserializeOwned>(&self, name: &str) -> Option<T> {
        serde_json::from_slice(self.values.get(name)?).ok()
    }

    /// `None` if the field is absent or no object.
    pub fn object(&self, name: &str) -> Option<Self> {
        Self::parse(self.values.get(name)?).ok()
    }

    /// Whether the field is there and says something.
    pub fn has(&self, name: &str) -> bool {
        self.raw(name)
            .is_some_and(|raw| !matches!(raw, b"null" | b"false" | b"[]"))
    }

    pub fn raw(&self, name: &str) -> Option<&[u8]> {
        self.values.get(name).map(|raw| &raw[..])
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.values.keys().map(String::as_str)
    }

    /// Each name with its JSON, for fields that have only been parsed.
    pub fn in_written_order(&self) -> Vec<(&str, &[u8])> {
        let fields = self.values.iter();
        let mut fields: Vec<_> = fields
            .map(|(name, json)| (name.as_str(), &json[..]))
            .collect();
        // They are all slices of the one text.
        fields.sort_by_key(|(_, json)| json.as_ptr());
        fields
    }

    pub fn set(&mut self, name: &str, value: &impl Serialize) {
        if let Ok(json) = serde_json::to_vec(value) {
            self.values.insert(name.into(), json.into());
            self.is_changed = true;
        }
    }

    pub fn remove(&mut self, name: &str) {
        self.is_changed |= self.values.remove(name).is_some();
    }

    /// Of its JSON, about.
    pub fn size(&self) -> usize {
        let fields = self.values.iter();
        fields
            .map(|(name, value)| name.len() + value.len() + 4)
            .sum::<usize>()
            + 2
    }

    pub fn to_value(&self) -> Value {
        serde_json::from_slice(&self.to_bytes()).unwrap_or_default()
    }

    /// Those of an object. Any other value has none.
    pub fn of(object: Value) -> Self {
        Self::parse(&object.to_string().into()).unwrap_or_default()
    }

    pub fn to_bytes(&self) -> Bytes {
        let mut json = Vec::with_capacity(self.size());
        json.push(b'{');
        for (name, value) in &self.values {
            if json.len() > 1 {
                json.push(b',');
            }
            serde_json::to_writer(&mut json, name).ok();
            json.push(b':');
            json.extend_from_slice(value);
        }
        json.push(b'}');
        json.into()
    }
}
