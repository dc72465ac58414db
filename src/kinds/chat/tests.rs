use std::cell::Cell;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use unicode_segmentation::UnicodeSegmentation;

use super::message::TEXT_LIMIT;
use super::*;
use crate::kinds::Message;

/// Writes marks as `<B>`, `</B>` and so on, for a provider that takes `limit` characters of text.
fn cut(source: &str, format: &str, limit: usize) -> Result<Vec<String>, String> {
    cut_with(source, format, |piece| {
        let mut out = String::new();
        piece.walk(|step, _| match step {
            Step::Text(text) => out.push_str(text),
            Step::Open(Mark::Link(address), _) => out.push_str(&format!("<Link {address}>")),
            Step::Open(Mark::Block(language), _) => out.push_str(&format!("<Block {language}>")),
            Step::Open(mark, _) => out.push_str(&format!("<{mark:?}>")),
            Step::Close(..) => out.push_str("</>"),
        });
        (piece.text.chars().count() <= limit).then_some(out)
    })
}

fn cut_with(text: &str, format: &str, write: impl Fn(&Piece) -> Option<String>) -> Result<Vec<String>, String> {
    let message = message(&serde_json::json!({"to": 1, "text": text, "format": format}).to_string());
    Ok(match Chat::read(&message)?.render(write)? {
        Rendered::Whole(payload) => vec![String::from_utf8(payload.into()).unwrap()],
        Rendered::Pieces(pieces) => pieces,
        Rendered::Recipients { .. } => unreachable!(),
    })
}

fn message(json: &str) -> Message {
    Message { key: Uuid::nil(), created_at: chrono::Utc::now(), json: json.to_owned().into() }
}

#[test]
fn a_bad_message_is_refused_by_the_name_of_its_field() {
    for (json, cause) in [
        (r#"{"text": "hi"}"#, "missing field `to`"),
        (r#"{"to": 1, "text": "hi", "txet": 1}"#, "unknown field `txet`"),
        (r#"{"to": [1], "text": "hi"}"#, "to: expected an id"),
        (r#"{"to": "", "text": "hi"}"#, "to: expected an id"),
        (r#"{"to": 1, "text": 5}"#, "text: invalid type"),
        (r#"{"to": 1, "text": " \n"}"#, "`text` is empty"),
        (r#"{"to": 1, "text": "hi", "format": "html"}"#, "format: unknown variant `html`"),
        (r#"{"to": 1, "text": "hi", "thread": true}"#, "thread: expected an id"),
        (r#"{"to": 1, "delete": 7, "text": "hi"}"#, "`delete` goes without content"),
        (r#"{"to": 1, "text": "hi", "reply_to": {"slto": "a"}}"#, "reply_to: expected an id, or a reference"),
        (r#"{"to": 1, "text": "hi", "mentions": ["<@1>"]}"#, "`mentions` takes bare ids"),
        (r#"{"to": 1, "text": "hi", "buttons": [{"text": "a"}]}"#, "buttons[0]: a button has either"),
        (r#"{"to": 1, "text": "hi", "buttons": [{"text": "a", "url": "tg://user?id=1"}]}"#, "`url` must be"),
        (r#"{"to": 1, "text": "hi", "buttons": [{"text": " ", "data": "1"}]}"#, "`text` takes 1 to"),
        (r#"{"to": 1, "attachments": [{"filename": "a", "content": "!"}]}"#, "file 1: `content` is not padded"),
        (r#"{"to": 1, "attachments": [{"filename": "a", "content": ""}]}"#, "file 1: needs"),
        (r#"[1, "hi", "plain"]"#, "expected an object"),
    ] {
        let error = Chat::read(&message(json)).err().unwrap();
        assert!(error.contains(cause), "{json}: {error}");
    }
    assert!(cut(&"a".repeat(TEXT_LIMIT + 1), "plain", 10).unwrap_err().contains("4 MiB"));
    assert_eq!(cut(&"a".repeat(10_000), "plain", 10).unwrap().len(), 1000);
    assert!(cut(&"a".repeat(10_001), "plain", 10).unwrap_err().contains("more than 1000 messages"));
}

#[test]
fn an_id_keeps_every_digit() {
    let message =
        message(r#"{"to": 18446744073709551616, "text": "hi", "thread": 1503435956.000240, "reply_to": null}"#);
    let chat = Chat::read(&message).unwrap();
    assert_eq!(
        (&*chat.to, chat.thread.as_deref(), chat.reply_to),
        ("18446744073709551616", Some("1503435956.000240"), None)
    );
}

#[test]
fn commonmark_becomes_text_and_marks() {
    for (source, expected) in [
        ("# Plan *A*\nDo **it**\nnow", "<Bold>Plan <Italic>A</></>\n\nDo <Bold>it</>\nnow"),
        ("2 * 3 \\* 4 &amp; snake_case_name ~~no~~", "2 * 3 * 4 & snake_case_name <Strike>no</>"),
        ("- a\n  - b\n    more\n- [x] c\n\n7. d\n8. e", "• a\n   • b\n      more\n• ☑ c\n\n7. d\n8. e"),
        ("1. a\n\n   b\n2. # c", "1. a\n   b\n2. <Bold>c</>"),
        ("1. run\n   ```sh title\n   ls\n     -l\n   ```\n2. done", "1. run\n<Block sh>ls\n  -l</>\n2. done"),
        ("- > q\n- ```\n  c\n  ```", "• \n<Quote>q</>\n• \n<Block >c</>"),
        ("> a\n> > b\n\nc\n\n---\nd", "<Quote>a\n\nb</>\n\nc\n\n———\n\nd"),
        ("|a|b|\n|-|-|\n|1<br>2|`x`|spare|\n\nz", "<Bold>a | b</>\n1\n2 | <Code>x</> | spare\n\nz"),
        ("Vec<T> <b>x</b>\n\n<div>\ny\n</div>", "Vec<T> <b>x</b>\n\n<div>\ny\n</div>"),
        (
            "[a](<https://e.example/a b>) ![](https://e.example/i)",
            "<Link https://e.example/a%20b>a</> <Link https://e.example/i>https://e.example/i</>",
        ),
        (
            "[me](tg://user?id=1) [f](src/f.rs) [l](http://localhost)",
            "me (tg://user?id=1) f (src/f.rs) l (<Address>http://localhost</>)",
        ),
        (
            "(see https://e.example/a_(b)_c), <https://e.example>.",
            "(see <Address>https://e.example/a_(b)_c</>), <Address>https://e.example</>.",
        ),
        ("**https://e.io/__init__.py** _a_", "<Bold><Address>https://e.io/__init__.py</></> <Italic>a</>"),
        ("https://e.io/*/a*b https://e.io/c*/d", "<Address>https://e.io/*/a*b</> <Address>https://e.io/c*/d</>"),
        ("https://e.io/a*b https://e.io/c*d", "<Address>https://e.io/a*b</> <Address>https://e.io/c*d</>"),
        ("\u{feff}# a\r\n\r\n- b\r\n", "<Bold>a</>\n\n• b"),
        ("#", "#"),
    ] {
        assert_eq!(cut(source, "markdown", 1000).unwrap(), [expected], "{source}");
    }
}

#[test]
fn punctuation_that_is_no_markup_stays_as_it_was_written() {
    for text in [
        "2. yes\n5. no",
        "1) a\n1) b",
        "+ added\n- removed",
        "Sources:\n\n[1]: example.com/a \"Title\"\n[^2]: Ibid",
        "about ~$30 (~$12 each), 3~5 or 7~9, ~/a and ~/b",
        "edit __init__.py, then 2*3*4",
        "if __name__ == \"__main__\": see __FILE__, _config_.yml, a.__b__ and f(*args, **kwargs)",
        "x**2 + y**2, (a+b)*(c+d)*e, π*r*r, a * b * c",
        "rm *.o src/*.rs lib/**/*.rs test_*.py */5 /* note */ COUNT(*) or '*' and '*'",
        "4111-****-****-1234, ***-**-6789, p***@a.io or j***@b.io, ____ and ____.",
        r"C:\Users\_me\.config\*.txt, D:\Program Files\_old\ and \\server\share\$c",
        r"..\_build and \\host",
        r"^\d+\.\d*$ or example\.com \{a\} ¯\_(ツ)_/¯",
        "\\( a_{1} * b_{2} *c \\) and $x_{i}*y_{j}$\n\\[\n- a \\\\ b\n=\n\\]\n$$\n+ \\{c\\}\n$$",
        "handlers[name](event), m[i][j](x), [&](y), Vec<std::string>, Ana <ana@e.example>",
        ">50% agree\n>>> import os",
        "def f():\n  return 1",
        "curl \\\n-v",
    ] {
        assert_eq!(cut(text, "markdown", 1000).unwrap(), [text]);
    }
}

#[test]
fn markup_is_read_as_the_writer_meant_it() {
    for (source, expected) in [
        (
            "これは**「重要」**です。**注意：**次、*「a」*と~~「旧」~~の",
            "これは<Bold>「重要」</>です。<Bold>注意：</>次、<Italic>「a」</>と<Strike>「旧」</>の",
        ),
        ("这是**重点**内容，**\"안녕\"**은 **ก่อน:**ไป", "这是<Bold>重点</>内容，<Bold>\"안녕\"</>은 <Bold>ก่อน:</>ไป"),
        ("**Note:**this, un**believ**able, **5**km", "<Bold>Note:</>this, un<Bold>believ</>able, <Bold>5</>km"),
        ("**2*3 = 6**, *a*b*, **~$5**, **.env**", "<Bold>2*3 = 6</>, <Italic>a*b</>, <Bold>~$5</>, <Bold>.env</>"),
        (r"**C:\dir\** and **/etc/**", r"<Bold>C:\dir\</> and <Bold>/etc/</>"),
        (
            "***a** b* __Two words__ _c_ **a**/**b**",
            "<Italic><Bold>a</> b</> <Bold>Two words</> <Italic>c</> <Bold>a</>/<Bold>b</>",
        ),
        ("**$5** and **$6**, snake\\_case \\[1\\] 1\\. a\\\nb", "<Bold>$5</> and <Bold>$6</>, snake_case [1] 1. a\nb"),
        ("* a\n\n> * b\n\n***\n\n~~~\n*c*\n~~~", "• a\n\n<Quote>• b</>\n\n———\n\n<Block >*c*</>"),
        ("|a|b|\n|-|-|\n|`x|y`|`p\\|q`|", "<Bold>a | b</>\n<Code>x|y</> | <Code>p|q</>"),
        (
            "See [1] and [it][1].\n\n[1]: https://e.io/a",
            "See <Link https://e.io/a>[1]</> and <Link https://e.io/a>it</>.\n\n[1]: <Address>https://e.io/a</>",
        ),
        ("Done![Here](https://e.io/_a_)", "Done!<Link https://e.io/_a_>Here</>"),
    ] {
        assert_eq!(cut(source, "markdown", 1000).unwrap(), [expected], "{source}");
    }
}

#[test]
fn a_draft_shows_no_half_written_markup() {
    for (written, shown) in [
        ("a **b", "a <Bold>b</>"),
        ("a **b *c ", "a <Bold>b <Italic>c</></>"),
        ("a **b*", "a <Bold>b</>"),
        ("a **", "a"),
        ("**a (", "<Bold>a</>"),
        ("```js", "…"),
        ("a **`b*", "a <Bold><Code>b*</></>"),
        ("a `", "a"),
        ("2*3 and __init__.py", "2*3 and __init__.py"),
        ("see [it](https://e.exa", "see it"),
        ("hi <@U12", "hi"),
        ("a\n-", "a"),
        ("a\n\n##", "a"),
        ("- ```sh\n  ls **a\n  ``", "• \n<Block sh>ls **a</>"),
        ("```\na\n```", "<Block >a</>"),
        ("**", "**"),
    ] {
        assert_eq!(cut(&draft::close(written), "markdown", 1000).unwrap(), [shown], "{written}");
    }
}

#[test]
fn the_earlier_pieces_of_a_draft_stay_as_it_grows() {
    let text: String = (0..400).map(|word| format!("w{word}{} ", if word % 23 == 0 { "." } else { "" })).collect();
    let whole = cut(&text, "plain", 300).unwrap();
    for end in 1..text.len() {
        let pieces = cut(&text[..end], "plain", 300).unwrap();
        let settled = pieces.len().saturating_sub(2);
        assert_eq!(pieces[..settled], whole[..settled]);
    }
}

/// Each try costs as much as writing the piece.
#[test]
fn a_piece_of_a_long_text_takes_few_tries() {
    for unit in ["**a** ", "`a`b ", "Your order is on its way. "] {
        let tries = Cell::new(0);
        let pieces = cut_with(&unit.repeat(60_000 / unit.len()), "markdown", |piece| {
            tries.set(tries.get() + 1);
            (piece.text.len() <= 1000 && piece.spans.len() <= 100).then(|| piece.text.into())
        });
        assert!(tries.get() <= 6 * pieces.unwrap().len(), "{unit:?}: {}", tries.get());
    }
}

#[test]
fn cuts_fall_where_a_reader_would_put_them() {
    for (source, format, expected) in [
        ("one two three\n\nfour\nfive six", "plain", &["one two three\n\n", "four\nfive six"][..]),
        ("One is two. Three is four", "plain", &["One is two. ", "Three is four"]),
        ("a\n\nbb cc dd ee ff gg hh ii", "plain", &["a\n\nbb cc dd ee ff gg ", "hh ii"]),
        (
            "一二三四五六七八九十一二。三四五六七八九十一二",
            "plain",
            &["一二三四五六七八九十一二。", "三四五六七八九十一二"],
        ),
        ("请看这里的链接https://e.example/ab", "plain", &["请看这里的链接", "https://e.example/ab"]),
        ("**one two three four five six**", "markdown", &["<Bold>one two three four</>", "<Bold>five six</>"]),
        ("a [b c d e f g h i j k l](http://e.io)", "markdown", &["a", "<Link http://e.io>b c d e f g h i j k l</>"]),
        ("hi\n```\n1 2 3 4 5\n6 7 8 9 0\n```", "markdown", &["hi", "<Block >1 2 3 4 5\n6 7 8 9 0</>"]),
        ("```c\n1 2\n 3 4 5 6 7 8 9 0 1 2\n```", "markdown", &["<Block c>1 2</>", "<Block c> 3 4 5 6 7 8 9 0 1 2</>"]),
    ] {
        assert_eq!(cut(source, format, 21).unwrap(), expected, "{source}");
    }
}

/// Work is counted in bytes shown to the writer, so that no clock is needed.
#[test]
fn awkward_texts_take_work_in_proportion_to_their_length() {
    let units = [
        "x", "\u{301}", "🇩🇪", "> ", "- ", "*a ", "**a** ", "[", "![a](b)", "`", "http://", " ", "\n", "|a", "1. >",
        "\\(", "$a", "_a", "\\*",
    ];
    for (unit, format) in units.into_iter().flat_map(|unit| [(unit, "plain"), (unit, "markdown")]) {
        let (text, work) = (format!("{}end", unit.repeat(30_000 / unit.len())), Cell::new(0));
        let pieces = cut_with(&text, format, |piece| {
            work.set(work.get() + piece.text.len() + piece.spans.len());
            piece.walk(|_, around| assert!(around.len() <= 7));
            (piece.text.len() <= 2000).then(|| piece.text.into())
        });
        assert!(pieces.unwrap().concat().ends_with("end"), "{unit:?}");
        assert!(work.get() < 250 * text.len(), "{unit:?} as {format}: {}", work.get());
    }
}

/// Looking back over a whole run at each of its characters would make this take hours.
#[test]
fn long_runs_are_read_once() {
    assert_eq!(cut(&format!("{}{}", "\r".repeat(300_000), "a".repeat(30)), "plain", 300_010).unwrap().len(), 2);
    let citations = format!("{}\n\n[1]: http://e.io/{}", "[1] ".repeat(50_000), "a".repeat(1_000_000));
    assert_eq!(cut(&citations, "markdown", usize::MAX).unwrap()[0].matches("[1]").count(), 50_001);
    let images = format!("a {}{}{}", "![".repeat(30_000), " ".repeat(1_000_000), "]()".repeat(30_000));
    assert_eq!(cut(&images, "markdown", 10).unwrap(), ["a"]);
}

fn soup() -> impl Strategy<Value = String> {
    const BITS: &[&str] = &[
        "word",
        "a",
        " ",
        " ",
        "  ",
        "\n",
        "\n\n",
        "\r\n",
        ". ",
        "**",
        "*",
        "_",
        "~~",
        "`",
        "\n```\n",
        "\n```rs\n",
        "\n> ",
        "\n- ",
        "\n  - ",
        "\n1. ",
        "\n# ",
        "\n    ",
        "[",
        "](https://e.io/x)",
        "](x)",
        "![",
        "https://e.io/a_b",
        "<b>",
        "&lt;",
        "\\",
        "|",
        "\n|-|-|\n",
        "👨‍👩‍👧",
        "🇩🇪",
        "e\u{301}",
        "日本語。",
        "\u{a0}",
        "[ ] ",
    ];
    prop::collection::vec(prop::sample::select(BITS), 0..150).prop_map(|bits| bits.concat() + "end")
}

fn ink(text: &str) -> String {
    text.split_whitespace().collect()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 500, rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..Default::default() })]

    #[test]
    fn plain_pieces_join_up_to_the_text_between_graphemes(text in soup(), limit in 20..200usize) {
        let mut rest = &*text;
        for piece in cut(&text, "plain", limit).unwrap() {
            // Only white space that would have been a piece on its own may be missing.
            let (skipped, after) = rest.split_once(&piece).unwrap();
            prop_assert!(skipped.trim().is_empty() && !piece.trim().is_empty());
            rest = after;
            let at = text.len() - rest.len();
            prop_assert!(rest.is_empty() || text.grapheme_indices(true).any(|(start, _)| start == at));
        }
        prop_assert_eq!(rest, "");
    }

    #[test]
    fn the_parser_keeps_every_word_in_order(source in soup()) {
        let shown = markdown::parse(&source, &[]).0;
        let mut letters = shown.chars().filter(|character| character.is_alphabetic());
        // An entity's name and a code block's language are markup.
        let written = source.replace("&lt;", "").replace("```rs", "");
        let is_kept = |word: &&str| ["word", "日本語", "end"].contains(word);
        for word in written.split(|c: char| !c.is_alphabetic()).filter(is_kept) {
            prop_assert!(word.chars().all(|letter| letters.any(|next| next == letter)), "{word} is missing from {shown}");
        }
        prop_assert!(!shown.contains(|c| matches!(c, '\u{fdd0}'..='\u{fdef}' | '\u{fffe}')), "a hidden character shows");
    }

    #[test]
    fn cutting_changes_no_character_or_mark_and_spares_what_fits(source in soup(), limit in 20..200usize) {
        // A line for each visible character, with its marks, and one for each link or stretch of code.
        let describe = |limit: usize| cut_with(&source, "markdown", |piece| {
            let mut lines = String::new();
            piece.walk(|step, around| match step {
                Step::Text(text) => {
                    let marks: Vec<_> = around.iter().filter(|mark| ***mark != Mark::Address).collect();
                    lines.extend(ink(text).chars().map(|character| format!("is {character} {marks:?}\n")));
                }
                Step::Open(Mark::Code | Mark::Block(_) | Mark::Link(_) | Mark::Address, text) => {
                    lines.push_str(&format!("unit {:03} {}\n", text.chars().count(), ink(text)));
                }
                Step::Open(..) | Step::Close(..) => {}
            });
            (piece.text.chars().count() <= limit).then_some(lines)
        }).unwrap().concat();
        let (whole, pieces) = (describe(usize::MAX), describe(limit));
        let characters = |lines: &str| lines.lines().filter(|line| line.starts_with("is ")).collect::<String>();
        prop_assert_eq!(characters(&whole), characters(&pieces));
        let units: Vec<_> = whole.lines().filter_map(|line| line.strip_prefix("unit ")?.split_once(' ')).collect();
        if units.iter().all(|(length, _)| length.parse::<usize>().unwrap() <= limit) {
            let kept = pieces.lines().filter_map(|line| line.strip_prefix("unit ")?.split_once(' '));
            let texts = |units: &mut dyn Iterator<Item = (&str, &str)>| units.map(|unit| unit.1.to_owned()).filter(|text| !text.is_empty()).collect::<Vec<_>>();
            prop_assert_eq!(texts(&mut units.into_iter()), texts(&mut { kept }));
        }
    }
}
