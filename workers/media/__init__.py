"""What a request has beside its tokens: pictures, or the input of an encoder."""
