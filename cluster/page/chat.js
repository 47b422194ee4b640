// The chat box. A turn joins the conversation once it has an answer, so a failed one can be sent again.

import { byId, element } from "./dom.js";

let seeingModels = [];

// The button for images is shown while the chosen model is among these.
export function offerImages(names = seeingModels) {
  seeingModels = names;
  byId("attach").hidden = !names.includes(byId("model").value);
}

export function startChat(ask) {
  const [transcript, message, send, attached] = ["transcript", "message", "send", "attached"].map(byId);
  let conversation = [];
  let underWay = null;

  async function takeTurn(content, images) {
    const earlier = conversation;
    const parts = images.map(({ src }) => ({ type: "image_url", image_url: { url: src } }));
    const question = { role: "user", content: images.length ? [...parts, { type: "text", text: content }] : content };
    const [reasoning, answer] = [element("p", "reasoning"), element("p", "assistant")];
    const turn = [element("p", "user", content), reasoning, answer];
    turn[0].prepend(...images);
    keepingToEnd(transcript, () => transcript.append(...turn));
    try {
      const body = JSON.stringify({ model: byId("model").value, messages: [...earlier, question], stream: true });
      const response = await ask("v1/chat/completions", { method: "POST", body, signal: underWay.signal });
      for await (const delta of deltas(response)) {
        keepingToEnd(transcript, () => {
          if (delta.reasoning_content) reasoning.append(delta.reasoning_content);
          if (delta.content) answer.append(delta.content);
        });
      }
    } catch (error) {
      if (error.name !== "AbortError") keepingToEnd(transcript, () => answer.after(element("p", "bad", error.message)));
    }
    if (answer.textContent) earlier.push(question, { role: "assistant", content: answer.textContent });
    else if (answer.isConnected) {
      message.value ||= content;
      attached.prepend(...images.map((image) => image.cloneNode()));
    }
  }

  byId("composer").addEventListener("submit", async (event) => {
    event.preventDefault();
    if (underWay) return underWay.abort();
    const [content, images] = [message.value.trim(), [...attached.children]];
    if (!content && !images.length) return;
    [underWay, message.value, send.textContent] = [new AbortController(), "", "Stop"];
    await takeTurn(content, images);
    [underWay, send.textContent] = [null, "Send"];
  });
  message.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    if (!underWay) byId("composer").requestSubmit();
  });
  byId("clear").addEventListener("click", () => {
    underWay?.abort();
    conversation = [];
    transcript.replaceChildren();
    attached.replaceChildren();
  });
  startAttaching(attached, message);
}

// Images are chosen with the button or pasted, and wait above the message until it is sent.
function startAttaching(attached, message) {
  function attach(files) {
    for (const file of files) {
      const [image, reader] = [Object.assign(element("img", ""), { alt: file.name }), new FileReader()];
      reader.addEventListener("load", () => attached.append(Object.assign(image, { src: reader.result })));
      reader.readAsDataURL(file);
    }
  }

  byId("model").addEventListener("change", () => offerImages());
  byId("attach").addEventListener("click", () => byId("files").click());
  byId("files").addEventListener("change", ({ target }) => {
    attach(target.files);
    target.value = "";
  });
  message.addEventListener("paste", ({ clipboardData }) => {
    if (!byId("attach").hidden) attach([...clipboardData.files].filter(({ type }) => type.startsWith("image/")));
  });
  attached.addEventListener("click", ({ target }) => target !== attached && target.remove());
}

async function* deltas(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read; !(read = await reader.read()).done; ) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new Error(event.error.message);
      yield* event.choices.map((choice) => choice.delta);
    }
  }
  throw new Error("The answer was cut off.");
}

// A reader who has scrolled up is left there.
function keepingToEnd(box, change) {
  const isAtEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 24;
  change();
  if (isAtEnd) box.scrollTop = box.scrollHeight;
}
