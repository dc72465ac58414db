//! The examples of docs/replies.md, run as they are written.

use crate::conformance::telegram::Telegram;
use crate::conformance::twilio::Twilio;
use crate::conformance::whatsapp::{self, WhatsApp};
use crate::conformance::{Fault, Mock, Provider};
use crate::rig::*;

#[tokio::test]
async fn the_examples_do_what_the_page_says() {
    let (bot, whatsapp, sms) =
        (Mock::<Telegram>::start().await, Mock::<WhatsApp>::start().await, Mock::<Twilio>::start().await);
    let (crm, backup) = (Receiver::start().await, Mailpit::start().await);
    crm.script([Reply::status(400)]);
    whatsapp.script(vec![Fault::Answer(whatsapp::error(400, 131026))]);
    let down = backup.destination("mail").replace(&backup.smtp_port.to_string(), &free_port().to_string());
    let chats = [bot.destination("bot"), whatsapp.destination("whatsapp"), sms.destination("sms")].concat();
    let rig = Rig::new(&[chats, crm.destination("crm", "0s"), down, backup.destination("backup")].concat()).await;
    let _sendonce = rig.spawn("run");

    let mut app = rig.session("app").await;
    for block in include_str!("../../docs/replies.md").split("```sql").skip(1) {
        let sql = block.split("```").next().unwrap().replace("'1 minute'", "'1 second'");
        for statement in sql.split(";\n") {
            app.sql(statement).await;
        }
    }
    rig.until_drained().await;

    let unsent = "select slot, state from sendonce.all_effects where state <> 'sent' order by slot";
    assert_eq!(rig.sql(unsent).await, "charge|failed\nfirst|expired\nreceipt|failed\nwhatsapp|failed");
    assert_eq!(bot.delivered(), ["Your order left on Monday.", "Found it."]);
    assert_eq!((whatsapp.delivered().len(), sms.delivered()), (0, vec!["Your parcel is here.".to_owned()]));
    assert_eq!(backup.mails().await.len(), 1);
}
