//! Generates `docs/fields.md` from the engines' tables. The tests on real engines read that page.

use super::Engine;
use crate::translate::{Api, Rule, RuleTable, extensions, known};

const OPENING: &str = "# Fields

Generated from the engines' tables by `UPDATE_DOCS=1 cargo test --lib fresh`. [Requests](requests.md) has the rules.

| Word | The field is |
|---|---|
| passed | Obeyed by the engine itself |
| translated | Changed, or the answer is, so that it takes effect. The numbered note says how, and what is still refused |
| translated | Put in the terms of a chat, a completion or embeddings, whose table then applies |
| refused | Answered with 400, unless it is empty or at its default |
";

/// Adds a note to `notes` if the cell needs a new one.
fn cell(table: &RuleTable, api: Api, field: &str, notes: &mut Vec<&'static str>) -> String {
    let own_rules = table.rules(api);
    let rules = own_rules.unwrap_or(api.rules_for_translating());
    let is_for_field = |rule: &&Rule| rule.fields.contains(&field);
    let mut cell = match rules.iter().find(is_for_field) {
        None => return "refused".into(),
        Some(_) if own_rules.is_none() => return "translated".into(),
        Some(rule) if rule.translation.is_none() => return "passed".into(),
        Some(_) => "translated".to_owned(),
    };
    for translation in rules
        .iter()
        .filter(is_for_field)
        .filter_map(|rule| rule.translation)
    {
        if !notes.contains(&translation.summary) {
            notes.push(translation.summary);
        }
        let position = notes.iter().position(|note| *note == translation.summary);
        cell += &format!(" ({})", position.unwrap() + 1);
    }
    cell
}

#[test]
fn the_page_of_fields_is_fresh() {
    let engines: Vec<_> = Engine::all()
        .filter_map(|engine| Some((engine.title(), engine.fields()?)))
        .collect();
    let titles: Vec<_> = engines.iter().map(|(title, _)| *title).collect();
    let mut notes = Vec::new();
    let mut page = OPENING.to_owned();
    for api in Api::ALL
        .into_iter()
        .filter(|api| known::of(*api).next().is_some())
    {
        page += &format!(
            "\n## {}\n\n| Field | {} |\n",
            api.route(),
            titles.join(" | ")
        );
        page += &format!("|---|{}\n", "---|".repeat(engines.len()));
        for field in known::of(api) {
            let cells = engines
                .iter()
                .map(|(_, table)| cell(table, api, field.name, &mut notes));
            page += &format!(
                "| `{}` | {} |\n",
                field.name,
                Vec::from_iter(cells).join(" | ")
            );
        }
    }
    page += "\n## Beyond the APIs\n\nEach engine obeys its own fields in chats, completions and embeddings, and refuses the rest.\n\n";
    let mut others: Vec<_> = extensions::all().map(|field| field.name).collect();
    for (title, table) in &engines {
        let has_rule = |name: &str| table.chat.iter().any(|rule| rule.fields.contains(&name));
        let is_obeyed = |name: &&str| {
            has_rule(name) || table.extensions.iter().any(|field| field.name == *name)
        };
        let own: Vec<_> = extensions::all()
            .map(|field| field.name)
            .filter(is_obeyed)
            .collect();
        others.retain(|name| !own.contains(name));
        page += &format!("- {title}: `{}`.\n", own.join("`, `"));
    }
    page += &format!("- None: `{}`.\n", others.join("`, `"));
    page += "\n## Notes\n\n";
    for (number, note) in (1..).zip(notes) {
        page += &format!("{number}. {note}.\n");
    }
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/fields.md");
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(path, &page).unwrap();
    }
    assert!(
        std::fs::read_to_string(path).unwrap() == page,
        "run UPDATE_DOCS=1 cargo test --lib fresh"
    );
}
