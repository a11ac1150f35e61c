//! Joins the files in `page/` and a report's data into one page.
//!
//! Text from a trace or a file name reaches the page only inside the JSON, and the script shows it
//! only as text nodes. Besides, the page's policy allows nothing but this script and this style.

use base64::prelude::{BASE64_STANDARD, Engine};
use sha2::{Digest, Sha256};

const TEMPLATE: &str = include_str!("page/page.html");
const STYLE: &str = include_str!("page/style.css");
const SCRIPT: &str = concat!(
    include_str!("page/common.js"),
    include_str!("page/axes.js"),
    include_str!("page/timeline.js"),
    include_str!("page/map.js"),
    include_str!("page/map-input.js"),
    include_str!("page/tables.js"),
    include_str!("page/sites.js"),
    include_str!("page/advice.js"),
    include_str!("page/main.js"),
);

pub fn html(json: &str) -> String {
    // A browser drops carriage returns before it hashes, and a checkout on Windows may have them.
    let [style, script] = [STYLE, SCRIPT].map(|text| text.replace('\r', ""));
    let [style_hash, script_hash] =
        [&style, &script].map(|text| BASE64_STANDARD.encode(Sha256::digest(text)));
    TEMPLATE
        .replace("{{style-hash}}", &style_hash)
        .replace("{{script-hash}}", &script_hash)
        .replace("{{style}}", &style)
        .replace("{{script}}", &script)
        // Last, so that nothing in it is replaced. Without `<` it cannot end its element.
        .replace("{{data}}", &json.replace('<', "\\u003c"))
}
