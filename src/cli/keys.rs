//! `keys`.

use llmjob::text::clock;
use llmjob::{Client, KeyStatus, Result};

use super::Printer;
use super::arguments::{KeysCommand, KeysVerb, Named};
use super::describe::or_dash;

pub(super) async fn keys(
    client: &Client,
    KeysCommand { verb, endpoint }: KeysCommand,
    printer: &Printer,
) -> Result<()> {
    let endpoint = Named { name: endpoint }.resolve_flag(client)?;
    match verb {
        KeysVerb::Add {
            person,
            max_in_flight,
        } => {
            printer.data(client.add_key(&endpoint, &person, max_in_flight).await?);
            printer.note(
                "added",
                format!("that is the key of {person} for {endpoint}; it is not shown again"),
            );
        }
        KeysVerb::Rm { person } => {
            client.remove_key(&endpoint, &person).await?;
            printer.note(
                "removed",
                format!("the key of {person} no longer opens {endpoint}"),
            );
        }
        KeysVerb::Ls { json } => {
            let keys = client.keys(&endpoint).await?;
            if json {
                printer.json(&keys);
            } else if keys.is_empty() {
                printer.note(
                    "note",
                    format!("{endpoint} has no keys but yours; `llmjob keys add PERSON` makes one"),
                );
            } else {
                printer.table(
                    [
                        "PERSON",
                        "ADDED",
                        "LIMIT",
                        "REQUESTS",
                        "TOKENS IN",
                        "TOKENS OUT",
                    ],
                    keys.iter().map(row),
                );
            }
        }
    }
    Ok(())
}

fn row(key: &KeyStatus) -> [String; 6] {
    [
        key.name.clone(),
        or_dash(key.created_at.map(clock)),
        or_dash(key.max_in_flight),
        key.counts.requests.to_string(),
        key.counts.tokens_in.to_string(),
        key.counts.tokens_out.to_string(),
    ]
}
