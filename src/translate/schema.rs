//! Checking a value against a JSON schema.

use serde_json::Value;

const LOCATION: &str = "urn:schema";

pub(crate) struct Schema {
    compiled: boon::Schemas,
    root: boon::SchemaIndex,
}

impl Schema {
    /// It reads no file and no URL, so a schema that refers to one is an error.
    pub fn compile(schema: &Value) -> Result<Self, String> {
        let mut compiler = boon::Compiler::new();
        compiler.use_loader(Box::new(boon::SchemeUrlLoader::new()));
        let explain = |error| format!("{error:#}");
        compiler
            .add_resource(LOCATION, schema.clone())
            .map_err(explain)?;
        let mut compiled = boon::Schemas::new();
        let root = compiler.compile(LOCATION, &mut compiled).map_err(explain)?;
        Ok(Self { compiled, root })
    }

    /// `value` is `None` for a text that is not JSON.
    pub fn check(&self, value: Option<Value>) -> Result<(), String> {
        let value = value.ok_or("it is not JSON")?;
        self.compiled.validate(&value, self.root).map_err(|error| {
            let first = error.causes.first().unwrap_or(&error);
            first.to_string()
        })
    }
}
