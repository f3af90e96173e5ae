//! Puts the page's files and a recording's data into one HTML document.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::Serialize;
use serde_json::{Map, json};

use crate::assets::{INDEX, SCRIPTS, STYLES};

/// The document may load nothing but itself. Its import map counts as an inline script.
const POLICY: &str = "default-src 'none'; script-src data: 'unsafe-inline'; style-src data:; img-src data:";
const MAIN_SCRIPT: &str = r#"<script type="module" src="page/main.js"></script>"#;
const TITLE: &str = "<title>";

pub(super) fn document(recording: &impl Serialize) -> String {
    let policy = format!(r#"<meta http-equiv="Content-Security-Policy" content="{POLICY}" />{TITLE}"#);
    let page = STYLES.iter().fold(INDEX.replacen(TITLE, &policy, 1), |page, (name, text)| {
        page.replacen(&format!("page/{name}"), &data_url("text/css", text), 1)
    });
    // A module at a data URL cannot import by a relative path, so the modules get names, which the import map resolves.
    let modules = SCRIPTS.iter().map(|(name, text)| {
        let text = text.replace(r#"from "./"#, r#"from "page/"#).replace(r#"import "./"#, r#"import "page/"#);
        (format!("page/{name}"), data_url("text/javascript", &text).into())
    });
    let scripts = format!(
        r#"<script type="importmap">{}</script>
    <script type="module">import "page/main.js";</script>
    <script type="application/json" id="recording">{}</script>"#,
        script_json(&json!({ "imports": Map::from_iter(modules) })),
        script_json(recording),
    );
    // The data goes in last, so that no replacement can match a name in it.
    page.replacen(MAIN_SCRIPT, &scripts, 1)
}

fn data_url(kind: &str, text: &str) -> String {
    format!("data:{kind};charset=utf-8;base64,{}", STANDARD.encode(text))
}

/// Only a `<` can end a script element or change how it is parsed. In JSON it occurs only in strings, which can escape it.
fn script_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("every map has keys that are strings or numbers").replace('<', "\\u003c")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn markup_in_the_data_stays_inside_its_element() {
        let name = format!("</script><!--<script>\\<{MAIN_SCRIPT}{TITLE}page/style.css");
        let document = document(&name);
        let (_, rest) = document.split_once(r#"id="recording">"#).unwrap();
        let (data, rest) = rest.split_once('<').unwrap();
        assert!(rest.starts_with("/script>"));
        assert_eq!(serde_json::from_str::<String>(data).unwrap(), name);
    }

    #[test]
    fn the_document_refers_to_no_other_file() {
        let document = document(&());
        assert!(!document.contains("src=\""));
        assert_eq!(document.matches("href=\"").count(), document.matches("href=\"data:").count());
    }
}
